"""PromQL that more than one dashboard uses."""


def rate(counter: str) -> str:
    return f"rate({counter}[$__rate_interval])"


def increase(counter: str) -> str:
    return f"increase({counter}[$__rate_interval])"


def peak(gauge: str) -> str:
    """The gauge's highest value, so that zooming out doesn't skip a spike."""
    return f"max_over_time({gauge}[$__rate_interval])"


def utilization(by: str = "", window: str = "$__rate_interval") -> str:
    """The busy share of observed time. Time that wasn't observed is neither busy nor idle."""
    return f"""
        sum by ({by}) (rate(gpu_busy_seconds_total[{window}]))
        / (sum by ({by}) (rate(gpu_observed_seconds_total[{window}])) > 0)
    """


def throttled(by: str) -> str:
    """The share of time throttled, from the gauge where the driver has no counter."""
    return f"""
        max by ({by}) (
          {rate("gpu_throttle_seconds_total")}
          or avg_over_time(gpu_throttle_active{{reason!="idle"}}[$__rate_interval])
        )
    """


def tagged(expression: str, label: str, text: str, source: str = "") -> str:
    """Add a label. `$1` in `text` is the value of the label `source`."""
    return f'label_replace({expression}, "{label}", "{text}", "{source}", "(.*)")'


FIRING = 'ALERTS{alertstate="firing"}'
