"""Where records come from: journals, other nodes, stack samples and NVML."""
