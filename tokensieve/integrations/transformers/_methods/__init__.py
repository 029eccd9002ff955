"""The third step of a request, which chooses the tokens of each image or video that stay.

`item` has what a method is given, and `base` applies a `budget` to any method. `built_in` and
`by_frame` hold the library's methods, and `own` calls the user's.
"""

from tokensieve.integrations.transformers._methods import built_in, by_frame
from tokensieve.integrations.transformers._methods.base import Method

BUDGETED: dict[str, type[Method]] = {
    "vidcom2": built_in.VidCom2,
    "cdpruner": by_frame.CDPruner,
    "evs": built_in.Evs,
    "divprune": by_frame.DivPrune,
    "random": built_in.Random,
    "uniform": built_in.Uniform,
}
NAMES = (*BUDGETED, "pixelprune")
