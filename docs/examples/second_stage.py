from gcdbench.extend import ChildParams, SimGCD, register


@register("method", "simgcd-again")
class SimGCDAgain(SimGCD):
    """Continues a finished SimGCD run, with its blocks and both of its heads."""

    parent_method = "simgcd"

    class Params(SimGCD.Params, ChildParams):
        pass


@register("method", "selex-then-simgcd")
class SelExThenSimGCD(SimGCDAgain):
    """Trains a classifier on SelEx's blocks. SelEx's head has no place here, so both heads start anew."""

    parent_method = "selex"
