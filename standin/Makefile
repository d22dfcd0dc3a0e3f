# Builds the stand-in for the torch of one environment: make -C standin PYTHON=… OUT=…
SITE := $(shell "$(PYTHON)" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))
TORCH_LIBRARIES := $(patsubst %,"$(SITE)/torch/lib/lib%.so",torch_cuda c10_cuda torch_python caffe2_nvrtc torch_cpu)

# The real libraries have no tail calls at their entry points, so a native stack shows which one a thread is in.
CXXFLAGS := -std=c++17 -O1 -fno-optimize-sibling-calls -fPIC -Wall -Werror
CXXFLAGS += -isystem "$(SITE)/nvidia/cu13/include" -isystem "$(SITE)/nvidia/nccl/include"

$(OUT)/libcuda.so.1: $(OBJECTS) $(OUT)/others.c
	$(CC) -fPIC -c -o $(OUT)/others.o $(OUT)/others.c
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1 -o $@ $(OBJECTS) $(OUT)/others.o

# Whatever else torch calls in CUDA, cuBLAS and NCCL succeeds and does nothing.
$(OUT)/others.c: $(OBJECTS)
	nm --defined-only --format=just-symbols $(OBJECTS) | sort -u > $(OUT)/defined
	nm --dynamic --undefined-only --format=just-symbols $(TORCH_LIBRARIES) | sed 's/@.*//' \
	    | grep -E '^(__cuda|cuda[A-Z]|nccl[A-Z]|cublas|cu[A-Z])' | sort -u | comm -23 - $(OUT)/defined \
	    | sed 's/.*/int &(void) { return 0; }/' > $@

$(OUT)/%.o: %.cpp $(wildcard *.h)
	@mkdir -p $(OUT)
	$(CXX) $(CXXFLAGS) -c -o $@ $<
