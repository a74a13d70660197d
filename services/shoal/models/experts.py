"""A mixture of experts: which layers have one, and how a row chooses."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Experts:
    """An expert's score is a softmax or a sigmoid of its logit, and its merit is that plus any bias.

    A row keeps the groups of neighbouring experts whose two best merits sum highest, and chooses the best
    merits in them. Their scores weigh their outputs.
    """

    layers: tuple[int, ...]
    count: int
    chosen: int
    mlp_size: int
    normalised: bool  # whether a row's weights sum to 1, before `scale`
    sigmoid: bool = False
    biased: bool = False
    scale: float = 1.0
    groups: int = 1
    chosen_groups: int = 1
    shared: int = 0  # further experts, which every row uses unweighted

    def __post_init__(self) -> None:
        if self.count % self.groups or self.chosen_groups > self.groups or 1 < self.groups > self.count // 2:
            raise ValueError(
                f"n_group ({self.groups}) must be at least topk_group ({self.chosen_groups}), and divide"
                f" num_experts ({self.count}) into groups of two or more"
            )
        if self.chosen > (most := self.count // self.groups * self.chosen_groups):
            raise ValueError(f"num_experts_per_tok ({self.chosen}) exceeds the {most} experts to choose from")
