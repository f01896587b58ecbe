# Builds the stand-in into the environment that has the CUDA build of PyTorch. The root's `make stand-in` calls it.
ENV := ../../.venv/cuda
OUT := $(ENV)/stand_in
SITE := $(wildcard $(ENV)/lib/python3*/site-packages)
CXXFLAGS := -std=c++20 -fPIC \
	$(addprefix -isystem $(SITE)/,nvidia/cu13/include nvidia/nccl/include triton/backends/nvidia/include torch/include)

all: $(OUT)/aten.so

# One library stands in for the runtime, the driver, NVML, cuBLAS and NCCL.
$(OUT)/libcuda.so.1: $(patsubst %,$(OUT)/%.o,devices memory streams kernels nccl stubs)
	$(CXX) -shared $^ -Wl,-soname,libcuda.so.1 -o $@
	ln -sf libcuda.so.1 $(OUT)/libcuda.so
	ln -sf libcuda.so.1 $(OUT)/libnvidia-ml.so.1

$(OUT)/aten.so: aten.cpp machine.h $(ENV)/installed | $(OUT)/libcuda.so.1
	$(CXX) $(CXXFLAGS) -shared $< -L$(SITE)/torch/lib -L$(OUT) -ltorch_cpu -lc10 -lc10_cuda -lcuda -o $@

$(OUT)/stubs.o: stubs.py $(ENV)/installed | $(OUT)
	$(ENV)/bin/python $< $(patsubst %,$(SITE)/torch/lib/lib%.so,c10_cuda torch_cuda torch_python caffe2_nvrtc) >$(OUT)/stubs.c
	$(CC) -fPIC -c $(OUT)/stubs.c -o $@

$(OUT)/%.o: %.cpp machine.h $(ENV)/installed | $(OUT)
	$(CXX) $(CXXFLAGS) -O1 -g -c $< -o $@

$(OUT):
	mkdir $@
