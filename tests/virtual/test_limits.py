import pytest
from support import forking_script, script, watch

pytestmark = pytest.mark.smoke
VIRTUAL = ["--virtual-gpus", "2"]
NO_CPU_KERNEL = "torch.linalg.lu_factor(torch.eye(3).cuda(), pivot=False)"
NCCL_ONLY = "dist.init_process_group('nccl', store=dist.HashStore(), rank=0, world_size=1)\n" \
    "dist.group.WORLD._get_backend(torch.device('cuda'))._is_initialized()"  # fmt: skip
TRITON = """
import triton
from triton.language.extra import libdevice
@triton.jit
def kernel(pointer):
    libdevice.brev(triton.language.load(pointer))
kernel[(1,)](torch.ones(1).cuda())
"""
EXTENSION = "from torch.utils.cpp_extension import load_inline\nload_inline('mine', '', cuda_sources='__global__')"


EXPORT = "torch.export.export(nn.Linear(1, 1).cuda(), (torch.ones(1).cuda(),))"
DLPACK = "torch.from_dlpack(torch.ones(1).cuda())"


@pytest.mark.parametrize("program", [NO_CPU_KERNEL, NCCL_ONLY, TRITON, EXTENSION, EXPORT, DLPACK])
def test_what_cannot_be_emulated_is_not_blamed_on_the_script(program):
    done = watch("python", script(program), options=VIRTUAL)
    assert (done.status, done.codes) == (2, []) and "this is devcheck's limit" in done.stderr


def test_a_limit_on_one_rank_is_no_missing_collective_on_the_other():
    forking_script(f"if rank:\n    {DLPACK}\ndist.barrier()", backend="nccl")
    done = watch("python", "train.py", options=VIRTUAL)
    assert (done.status, done.codes) == (2, [])


def test_compile_runs_eagerly_and_the_run_says_so():
    script("print(list(torch.compile(nn.Linear(1, 1).cuda(), mode='max-autotune').state_dict())[0])\n"
           "print(torch.compile(lambda x: x + 1)(torch.ones(1).cuda()))")  # fmt: skip
    done = watch("python", "train.py", options=VIRTUAL)
    done.assert_clean()
    assert done.stdout == "_orig_mod.weight\ntensor([2.], device='cuda:0')\n"
    assert "ran eagerly" in done.stderr and "on virtual GPUs" in done.stderr
    assert done.document["gpus"]["kind"] == "virtual"


def test_a_pretrained_model_generates_without_downloading_cuda_kernels(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script("""
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).save_pretrained("model")
        model = LlamaForCausalLM.from_pretrained("model", device_map="cuda:1")
        print(model.generate(torch.ones(1, 3, dtype=int, device=1), max_new_tokens=2).device)
    """)
    done = watch("python", "train.py", options=VIRTUAL)
    done.assert_clean()
    assert done.stdout == "cuda:1\n" and "kernel" not in done.stderr


@pytest.mark.parametrize("program", ["torch.ones(1, device='cuda:63')", "torch.cuda.set_device(63)"])
def test_a_script_that_lacks_a_gpu_gets_a_hint(program):
    done = watch("python", script(program))
    assert done.status == 1 and "--virtual-gpus" in done.findings[0]["help"]


def test_a_gpu_tensor_stays_one_in_a_spawned_process():
    script("""
        def show(rank, tensor):
            print(tensor.device)
        if __name__ == "__main__":
            torch.multiprocessing.spawn(show, (torch.ones(1, device=1),))
    """)
    assert watch("python", "train.py", options=VIRTUAL).stdout == "cuda:1\n"


def test_a_scripts_own_check_for_a_gpu_tensor_is_its_own_fault():
    script("def kernel(x):\n    assert x.is_cuda, 'x must be a CUDA tensor'  # <-\nkernel(torch.ones(1))")
    done = watch("python", "train.py", options=VIRTUAL)
    done.assert_blames("rank-crash")
    assert done.status == 1 and "devcheck's limit" not in done.stderr


def test_a_limit_hides_no_finding_that_came_before_it():
    mismatch = "dist.all_reduce(torch.ones(2, device=rank, dtype=[torch.int32, torch.float32][rank]))  # <-\n"
    forking_script(f"torch.cuda.set_device(rank)\n{mismatch}dist.barrier()\n{DLPACK}", backend="gloo")
    done = watch("python", "train.py", options=VIRTUAL)
    done.assert_blames("collective-mismatch")
    assert done.status == 1 and len(done.codes) == 1 and "this is devcheck's limit" in done.stderr
