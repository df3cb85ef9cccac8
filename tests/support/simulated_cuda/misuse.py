"""Small mistakes that the device must refuse, and near misses that it must allow."""

import torch


def _ones():
    return torch.ones(3, device="cuda")


def _captured(function):
    def run():
        values = _ones()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            function(values)

    return run


CASES = {
    "adding a host tensor": lambda: _ones() + torch.ones(3),
    "joining a host tensor": lambda: torch.cat([_ones(), torch.ones(3)]),
    "adding to a host scalar in place": lambda: torch.zeros(()).add_(_ones().sum()),
    "indexing the host from the device": lambda: torch.ones(3)[_ones().long()],
    "numpy": lambda: _ones().numpy(),
    "a host generator": lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
    "a captured item": _captured(lambda values: values.sum().item()),
    "a captured download": _captured(lambda values: values.cpu()),
    "a captured upload": _captured(lambda _: torch.tensor([1.0], device="cuda")),
    "a captured mask": _captured(lambda values: values[values > 0]),
    "a captured nonzero": _captured(torch.nonzero),
    "a captured synchronize": _captured(lambda _: torch.cuda.synchronize()),
    "adding a host scalar": lambda: _ones() + torch.tensor(1.0),
    "indexing the device from the host": lambda: _ones()[torch.tensor([0, 1])],
    "a device generator": lambda: torch.rand(3, device="cuda", generator=torch.Generator("cuda")),
}


def errors():
    """Return each case's error message, which is empty if it had none."""
    found = dict.fromkeys(CASES, "")
    for name, case in CASES.items():
        try:
            case()
        except (RuntimeError, TypeError) as error:
            found[name] = str(error)
    return found


def totals_of_a_graph():
    """Record `total += on_device * on_host`, and change both factors between two replays."""
    total, on_device = torch.zeros((), device="cuda"), torch.tensor(2.0, device="cuda")
    on_host, graph = torch.tensor(3.0), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += on_device * on_host
    totals = [total.item()]
    for _ in range(2):
        graph.replay()
        totals.append(total.item())
        on_device.fill_(10)
        on_host.fill_(1000)
    return totals
