"""The one reader of a model's config. Every service learns what a model is from here."""

from dataclasses import fields, is_dataclass, replace
from pathlib import Path

from shoal.checkpoint.files import faults_in
from shoal.checkpoint.model_files import ModelFiles, open_model
from shoal.checkpoint.quantization.config import read_quantization
from shoal.common.errors import SetupError
from shoal.common.settings import ModelSettings
from shoal.models.config import ModelConfig
from shoal.models.families import ENCODER_HEADS, ENCODERS, FAMILIES
from shoal.models.identity import identity_text
from shoal.models.spec import ModelSpec, Pooling


def read_spec(path: Path, settings: ModelSettings | None = None) -> ModelSpec:
    return read_config_and_spec(open_model(path), settings)[1]


def read_config_and_spec(files: ModelFiles, settings: ModelSettings | None) -> tuple[ModelConfig, ModelSpec]:
    flags = {"block_size": settings.block_size, "mask_token_id": settings.mask_token_id} if settings else {}
    flags = {key: value for key, value in flags.items() if value is not None}
    with faults_in(files.config_path):
        config = ModelConfig(files.config(diffusion="block_size" in flags)).text_model().with_values(**flags)
        pools = files.has_pooling_module()
        family = _find_encoder(config) or _find_decoder(config, pools)
        read_quantization(config)  # An unsupported scheme is refused before any weights are fetched.
        dtype = str(config.get("dtype") or config.get("torch_dtype") or "bfloat16")
        if pools:  # A classifier's head is then unused.
            config = config.with_values(architectures=None)
        spec = replace((FAMILIES | ENCODERS)[family].read(config), family=family, dtype=dtype)
        if config.has("is_causal") and not (config.flag("is_causal") or spec.blocks or spec.bidirectional):
            raise ValueError("is_causal must be true: attention to later tokens is not supported")
        if pools or spec.pooling:
            spec = _as_pooling_model(spec, files)
        spec = replace(spec, identity=identity_text(spec, config))
    if flags and not spec.blocks:
        flag = "--block-size" if "block_size" in flags else "--mask-token-id"
        raise SetupError(f"{flag} is for block-diffusion models, and this one is autoregressive")
    return config, spec


def describe_difference(new: object, old: object, name: str = "") -> str | None:
    """The first field in which two specs differ, such as "layers[0].mixer.heads 8, not 4".

    The family's name alone is no difference. GGUF calls Mistral a Llama, and has one name for both Gemmas.
    """
    if isinstance(new, ModelSpec) and isinstance(old, ModelSpec):
        new = replace(new, family=old.family)
    if new == old:
        return None
    if is_dataclass(new) and type(new) is type(old):
        names = [each.name for each in fields(new) if each.compare]
        parts = [(getattr(new, each), getattr(old, each), f"{name}.{each}".lstrip(".")) for each in names]
    elif type(new) is tuple and type(old) is tuple:
        parts = [(len(new), len(old), name)]
        parts += [(*pair, f"{name}[{at}]") for at, pair in enumerate(zip(new, old, strict=False))]
    else:
        return f"{name} {new}, not {old}"
    return next(filter(None, (describe_difference(*part) for part in parts)))


def _as_pooling_model(spec: ModelSpec, files: ModelFiles) -> ModelSpec:
    """The spec, with the pooling and the longest input that sentence-transformers would give the model."""
    if spec.blocks:
        raise ValueError("a block-diffusion model is not supported as an embedder")
    described = files.sentence_files()
    longest = described.longest_input or files.tokenizer_config().get("model_max_length")
    if type(longest) in (int, float) and longest and 1 <= longest < spec.context_length:
        spec = spec.limited_to(int(longest))
    if described.mode is None:
        return spec
    return replace(
        spec,
        pooling=Pooling(mode=described.mode),
        tied_embeddings=True,
        logit_cap=None,
        names=spec.names.without_head(),
    )


def _find_encoder(config: ModelConfig) -> str | None:
    model_type, architectures = config.get("model_type"), config.architectures()
    for name, family in ENCODERS.items():
        # Some XLM-RoBERTa checkpoints name RoBERTa's architecture, and the reverse.
        alike = [each for each in ENCODERS.values() if each.read is family.read]
        is_named = any(each.architecture + head in architectures for each in alike for head in ENCODER_HEADS)
        if (model_type == name and not architectures) or (model_type in (name, None) and is_named):
            return name
    return None


def _find_decoder(config: ModelConfig, pools: bool) -> str:
    model_type, architectures = config.get("model_type"), config.architectures()
    for name, family in FAMILIES.items():
        if model_type is None and family.architecture in architectures:
            return name
        # A fine-tune of a multimodal model's text may keep one of the two names from the whole model.
        alike = [each.architecture for each in FAMILIES.values() if each.read is family.read]
        if model_type == name and (not architectures or any(each in architectures for each in alike)):
            return name
        # An embedder is saved without its head, under a name such as Qwen3Model.
        if model_type == name and pools and not config.has("auto_map") and architectures[0].endswith("Model"):
            return name
    found = ", ".join(architectures) or "unnamed"
    raise ValueError(
        f"the architecture {found} (model_type {model_type!r}) is not supported;"
        " docs/models.md lists those that are, and docs/extending.md says how to add one"
    )
