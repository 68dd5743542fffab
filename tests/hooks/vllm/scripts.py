"""What the scripts of `fixtures.script` share."""

from random import Random

IN_ORDER = {"async_scheduling": False}
LORA = {"enable_lora": True, "max_loras": 2, "max_cpu_loras": 4, "max_lora_rank": 8}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def drafts(count):
    config = {"method": "ngram_gpu", "num_speculative_tokens": count, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    return {"speculative_config": config}


def connector(folder, role="kv_both"):
    extra = {"shared_storage_path": str(folder / "pages")}
    config = {"kv_connector": "ExampleConnector", "kv_role": role, "kv_connector_extra_config": extra}
    return {"kv_transfer_config": config, "enable_prefix_caching": False}


def edit_on_restore(change):
    """`change` gets a file's name and its rows: [tokens, heads, key and value]."""
    import safetensors.torch

    from fixtures.script import around

    @around(safetensors.torch, "load_file")
    def _(load, path, *args, **kwargs):
        tensors = load(path, *args, **kwargs)
        return {"kv_cache": change(str(path), tensors["kv_cache"])} if "kv_cache" in tensors else tensors


def ids(seed, length):
    rng = Random(seed)
    return [rng.randrange(3, 250) for _ in range(length)]


def name_of(req):
    """Without the suffix that vLLM adds."""
    return req and req.rpartition("-")[0]


def faults_of(result):
    return {(name_of(fault["req"]), fault["kind"]) for fault in result.faults}
