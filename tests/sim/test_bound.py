import pytest

from benchmarks.quality.regret.bound import Times, shares_of_bound

STOCK = Times(total_s=100, mean_request_s=10, mean_ttft_s=1, worst_ttft_s=6)


def test_each_time_is_set_against_its_own_limit():
    shares = shares_of_bound(Times(110, 12, 3.25, 20), STOCK)
    assert shares == pytest.approx(dict.fromkeys(set(Times._fields) - {"p99_itl_s"}, 1))


def test_a_target_widens_one_limit_and_fixed_clients_lift_another():
    shares = shares_of_bound(Times(110, 15, 99, 20), STOCK, has_target=True, fixed_clients=True)
    assert shares == pytest.approx({"total_s": 1, "mean_request_s": 1, "worst_ttft_s": 1})
