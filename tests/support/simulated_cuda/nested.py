"""Walking an operation's arguments. This runs for every operation, and torch's pytree is slower."""


def map_nested(function, value):
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([map_nested(function, each) for each in value])
    if kind is dict:
        return {name: map_nested(function, each) for name, each in value.items()}
    return function(value)


def flatten(value):
    leaves = []
    map_nested(leaves.append, value)
    return leaves
