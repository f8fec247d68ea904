"""Models under torch.compile(backend="rocfuse"), beside eager PyTorch, on a GPU.

They are in f16, except for `lstm-f32`. The LSTMs have Kokoro's size, and eager PyTorch runs them
with cuDNN or MIOpen.

It needs transformers. The weights are random. On a machine with no compiler, first
run it elsewhere with --fill-cache, and bring the folder that ROCFUSE_CACHE_DIR names.
"""

import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from networks.hugging_face import FirstOutput, keep_attention_fused
from tables import is_chosen, new_parser, print_table, save
from torch import Tensor, nn

import rocfuse.pytorch

Case = tuple[nn.Module, Tensor]

_CALLS, _ROUNDS = 10, 7
VARIANTS = {"default": {}, "freeze": {"freeze": True}}


class _Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.LSTM(512, 256, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def _resnet(batch: int, **sizes: Any) -> Case:
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    model = transformers.ResNetForImageClassification(config)
    return FirstOutput(model, "pixel_values"), torch.randn(batch, 3, 224, 224)


def _text(family: str, batch: int, length: int, **sizes: int) -> Case:
    config = getattr(transformers, f"{family}Config")(vocab_size=1000, **sizes)
    model = getattr(transformers, f"{family}Model")(config)
    return FirstOutput(model, "input_ids", use_cache=False), torch.randint(0, 1000, (batch, length))


# fmt: off
MODELS: dict[str, Callable[[], Case]] = {
    "resnet18": lambda: _resnet(1, layer_type="basic", depths=[2] * 4,
                                hidden_sizes=[64, 128, 256, 512]),
    "resnet50": lambda: _resnet(32),
    "minilm": lambda: _text("Bert", 8, 128, hidden_size=384, intermediate_size=1536,
                            num_hidden_layers=6),
    "gpt2": lambda: _text("GPT2", 4, 512, n_layer=6, bos_token_id=0, eos_token_id=0),
    "llama": lambda: _text("Llama", 1, 1024, hidden_size=2048, intermediate_size=8192,
                           num_hidden_layers=2, num_attention_heads=32, num_key_value_heads=8),
    **dict.fromkeys(("lstm", "lstm-f32"), lambda: (_Recurrent(), torch.randn(1, 256, 512))),
}
# fmt: on


def build(name: str, device: str) -> Case:
    torch.manual_seed(0)
    with torch.device(device):
        model, x = MODELS[name]()
    dtype = torch.float32 if name.endswith("-f32") else torch.float16
    return model.eval().to(dtype), x.to(dtype) if x.is_floating_point() else x


def compiled(model: nn.Module, x: Tensor, **options: Any) -> Callable[[Tensor], Tensor]:
    function = torch.compile(model, backend="rocfuse", options=options)
    function(x)
    return function


def microseconds(call: Callable[[], object]) -> dict[str, float]:
    """For each call: the time until it returns, and the time when calls are queued end to end."""
    host, total = [], []
    for _ in range(_ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_CALLS):
            call()
        host.append(time.perf_counter() - start)
        torch.cuda.synchronize()
        total.append(time.perf_counter() - start)
    seconds = {"host_us": statistics.median(host), "us": statistics.median(total)}
    return {name: round(value / _CALLS * 1e6) for name, value in seconds.items()}


def prepare(name: str) -> tuple[Tensor, Tensor, dict[str, Callable[[Tensor], Tensor]]]:
    """The input, the result in f32, and each way to run the model."""
    model, x = build(name, "cuda")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        truth = copy.deepcopy(model).float()(x.float() if x.is_floating_point() else x)
    ways = {variant: compiled(model, x, **options) for variant, options in VARIANTS.items()}
    return x, truth, {"eager": model, **ways}


def measure(function: Callable[[Tensor], Tensor], x: Tensor, truth: Tensor) -> dict[str, float]:
    error = float((function(x) - truth).abs().max() / truth.abs().max())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function(x)
    replayed = microseconds(graph.replay)["us"]
    return {**microseconds(lambda: function(x)), "graph_us": replayed, "error": round(error, 5)}


@torch.no_grad()
def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--fill-cache", metavar="ARCH", help="only compile; needs no GPU")
    options = parser.parse_args()
    rocfuse.pytorch.allow_rnns()
    keep_attention_fused()
    results = {}
    for name in (name for name in MODELS if is_chosen(options, name)):
        torch.compiler.reset()
        if options.fill_cache:
            for variant in VARIANTS.values():
                compiled(
                    *build(name, "meta"), **variant, arch=options.fill_cache, compile_only=True
                )
            continue
        x, truth, ways = prepare(name)
        results[name] = {way: measure(function, x, truth) for way, function in ways.items()}
    if results:
        header = "Model", "Run as", "Host, us", "Call, us", "Captured, us", "Error against f32"
        rows = [(n, w, *row.values()) for n, ways in results.items() for w, row in ways.items()]
        print_table(header, rows, labels=2)
        save(options, results)


if __name__ == "__main__":
    main()
