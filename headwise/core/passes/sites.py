"""The sites where a pass can be read or edited, with TransformerLens's names and axis orders."""

from typing import NamedTuple

from headwise.core.model.anatomy import Anatomy


class Site(NamedTuple):
    hook: str
    axes: tuple[str, ...]
    """The axes after `batch`. `row` is the position; for attention weights, the query's."""

    @property
    def in_block(self) -> bool:
        return self.hook.startswith("blocks")

    def axis(self, name: str) -> int:
        return 1 + self.axes.index(name)

    @property
    def head_axis(self) -> str | None:
        return next((axis for axis in self.axes if axis in ("head", "kv_head")), None)


_STREAM = ("row", "d_model")
_QUERIES = ("row", "head", "d_head")
_KEYS = ("row", "kv_head", "d_head")
_WEIGHTS = ("head", "row", "key")

# In the order that a pass reaches them.
SITES = {
    "embed": Site("hook_embed", _STREAM),
    "pos_embed": Site("hook_pos_embed", _STREAM),
    "resid_pre": Site("blocks.{}.hook_resid_pre", _STREAM),
    "q": Site("blocks.{}.attn.hook_q", _QUERIES),
    "k": Site("blocks.{}.attn.hook_k", _KEYS),
    "v": Site("blocks.{}.attn.hook_v", _KEYS),
    "rot_q": Site("blocks.{}.attn.hook_rot_q", _QUERIES),
    "rot_k": Site("blocks.{}.attn.hook_rot_k", _KEYS),
    "scores": Site("blocks.{}.attn.hook_attn_scores", _WEIGHTS),
    "pattern": Site("blocks.{}.attn.hook_pattern", _WEIGHTS),
    "log_pattern": Site("blocks.{}.attn.log_pattern", _WEIGHTS),
    "z": Site("blocks.{}.attn.hook_z", _QUERIES),
    "attn_out": Site("blocks.{}.hook_attn_out", _STREAM),
    "resid_mid": Site("blocks.{}.hook_resid_mid", _STREAM),
    "mlp_out": Site("blocks.{}.hook_mlp_out", _STREAM),
    "image_out": Site("blocks.{}.hook_image_out", _STREAM),
    "resid_post": Site("blocks.{}.hook_resid_post", _STREAM),
    "logits": Site("hook_logits", ("row", "vocab")),
}
WEIGHT_SITES = ("scores", "pattern", "log_pattern")


class Point(NamedTuple):
    """A site in one layer."""

    site: str
    layer: int | None = None

    @property
    def name(self) -> str:
        return SITES[self.site].hook.format(self.layer)


def hookable_sites(anatomy: Anatomy) -> list[str]:
    # log_pattern is derived for losses to read; nothing later depends on it.
    family = anatomy.family
    present = {
        "log_pattern": False,
        "pos_embed": family.pos_embed,
        "resid_mid": family.after_mid,
        "image_out": family.vision and family.vision.deep,
    }
    return [site for site in SITES if present.get(site, True)]


def hookable_points(anatomy: Anatomy) -> list[Point]:
    sites = hookable_sites(anatomy)
    first = [Point(site) for site in sites if site.endswith("embed")]
    inner = [site for site in sites if SITES[site].in_block]
    layers = range(anatomy.n_layers)
    return [*first, *(Point(site, layer) for layer in layers for site in inner), Point("logits")]


def axis_sizes(anatomy: Anatomy, *, rows: int, keys: int) -> dict[str, int]:
    return {
        "row": rows,
        "key": keys,
        "head": anatomy.n_heads,
        "kv_head": anatomy.n_key_value_heads,
        "d_head": anatomy.d_head,
        "d_model": anatomy.d_model,
        "vocab": anatomy.d_vocab,
    }
