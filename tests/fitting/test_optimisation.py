import torch

from torchstein.fitting.optimisation import Lasso, Metric, lbfgs, proximal_gradient


def flat(point):
    return Metric(torch.ones_like(point))


def rosenbrock(point):
    point = point.detach().requires_grad_()
    value = (1 - point[:, 0]) ** 2 + 100 * (point[:, 1] - point[:, 0] ** 2) ** 2
    return value.detach(), torch.autograd.grad(value.sum(), point)[0]


def test_a_batch_of_curved_valleys_is_solved_side_by_side():
    starts = torch.tensor([[-1.2, 1.0], [1.0, 1.0], [3.0, -2.0]], dtype=torch.float64)
    solution = lbfgs(rosenbrock, starts, flat, tolerance=1e-14, max_iter=500)
    assert solution.converged
    torch.testing.assert_close(solution.point, torch.ones_like(starts), atol=1e-5, rtol=0)
    assert not lbfgs(rosenbrock, starts, flat, tolerance=1e-14, max_iter=3).converged


def test_a_false_gradient_is_not_called_converged():
    def uphill(point):
        return point.square().sum(1), -point

    assert not lbfgs(uphill, torch.ones(1, 2), flat, tolerance=1e-9, max_iter=50).converged


def test_the_lasso_shrinks_groups_as_its_closed_form_says():
    target = torch.tensor([[0.5, 3.0, 4.0, 0.6, 0.6, -2.0]], dtype=torch.float64)
    lasso, start = Lasso(torch.tensor([0, 1, 1, 2, 2, 3])), torch.zeros_like(target)

    def bowl(point):
        return (point - target).square().sum(1) / 2, point - target

    solution = proximal_gradient(bowl, start, flat(start), lasso, 1, tolerance=1e-16, max_iter=99)
    assert solution.point.round(decimals=6).tolist() == [[0.5, 2.4, 3.2, 0, 0, -1]]
