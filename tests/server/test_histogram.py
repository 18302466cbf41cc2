import prometheus_client

from tokenloom.server.metrics import ModelMetrics


def test_a_histogram_is_written_as_the_librarys_own_would_be():
    def lines(registry):
        written = prometheus_client.generate_latest(registry).decode().splitlines()
        return [line for line in written if "iteration_tokens" in line and not line.startswith(f"{name}_created")]

    ours, theirs, name = ModelMetrics(), prometheus_client.CollectorRegistry(), "tokenloom_iteration_tokens"
    own = prometheus_client.Histogram(name, "Tokens in a step.", buckets=[2**i for i in range(14)], registry=theirs)
    for amount, count in [(0, 1), (1, 2), (3, 1), (4, 5), (8192, 1), (8193, 3)]:
        ours.iteration_tokens.observe(amount, count)
        for _ in range(count):
            own.observe(amount)
    assert lines(ours) == lines(theirs)
