def list_scenarios() -> None:
    """The built-in scenarios, a line each."""
    from ..supervisor.scenario import built_in

    scenarios = built_in()
    width = max(len(scenario.name) for scenario in scenarios)
    for scenario in scenarios:
        print(f"{scenario.name:<{width}}  {scenario.settings.summary}")
