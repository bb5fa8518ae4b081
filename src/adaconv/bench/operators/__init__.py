"""Each operator's cases and rivals."""

from adaconv.bench.case import Case
from adaconv.bench.operators import box, deform_aggregate, deform_conv, involution, roi, shape

USER_CASES: list[Case] = [
    *involution.USER_CASES,
    *box.USER_CASES,
    *deform_conv.USER_CASES,
    *deform_aggregate.USER_CASES,
    *roi.USER_CASES,
    *shape.USER_CASES,
]
OPERATORS = list(dict.fromkeys(type(case) for case in USER_CASES))
