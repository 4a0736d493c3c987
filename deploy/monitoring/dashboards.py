"""Writes the chart's Grafana dashboards. With --check it only says whether they are current."""

import argparse
import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from panels import (
    IN_NAMESPACE,
    OF_MODEL,
    Row,
    board,
    figure,
    graph,
    heat_map,
    percentiles,
    quantile,
    rate,
    ratio,
    total,
)

FOLDER = Path(__file__).resolve().parents[2] / "helm/flotilla/files/dashboards"
MODEL, REPLICA, STAGE = "{{model}}", "{{model}} {{replica}}", "{{model}} {{replica}} stage {{stage}}"
BY_REPLICA, BY_STAGE = "model, replica", "model, replica, stage"


def serving() -> Dashboard:
    requests, generated = rate("flotilla_router_requests_total"), rate("flotilla_router_completion_tokens_total")
    prompt, cached = rate("flotilla_router_prompt_tokens_total"), rate("flotilla_router_cached_tokens_total")
    running, waiting = (
        total(f"vllm:num_requests_{state}", "model_name", f'{IN_NAMESPACE}, model_name=~"$model"')
        for state in ("running", "waiting")
    )
    first_token = f"histogram_quantile(0.95, {rate('flotilla_router_first_token_seconds_bucket', 'le')})"
    gap = f"histogram_quantile(0.5, {rate('flotilla_router_inter_token_seconds_bucket', 'le')})"
    now: Row = [
        figure("Requests", "Accepted, a second.", "reqps", f"sum({requests})"),
        figure("Output tokens a second", "Over all chosen models.", "short", f"sum({generated})"),
        figure("First token, p95", "From a request's arrival.", "s", first_token),
        figure("Between tokens, p50", "As routers receive them.", "s", gap),
        figure("Running", "Sequences that hold KV pages.", "short", f"sum({running})"),
        figure("Waiting", "Sequences in a replica's queue, or held by a router.", "short", f"sum({waiting})"),
    ]
    latency: Row = [
        graph(
            "Time to first token",
            "From a request's arrival: tokenising, the queue and the prompt.",
            "s",
            percentiles("flotilla_router_first_token_seconds"),
        ),
        graph(
            "Time between tokens",
            "Long prompts in the same steps, preemptions and resumes lengthen the tail.",
            "s",
            percentiles("flotilla_router_inter_token_seconds"),
        ),
        heat_map(
            "Time between tokens, spread",
            "Tokens a second in each bucket.",
            "s",
            rate("flotilla_router_inter_token_seconds_bucket", "le"),
            "{{le}}",
        ),
        graph("Queue time", "Until a sequence's first step.", "s", percentiles("flotilla_queue_seconds"), width=12),
        graph("Total time", "Of completed requests.", "s", percentiles("flotilla_router_request_seconds"), width=12),
    ]
    traffic: Row = [
        graph(
            "Requests",
            "Those that a replica accepted, and those whose client left.",
            "reqps",
            {f"{MODEL} accepted": requests, f"{MODEL} cancelled": rate("flotilla_router_cancellations_total")},
        ),
        graph(
            "Tokens a second",
            "Prompt tokens include cached ones.",
            "short",
            {f"{MODEL} output": generated, f"{MODEL} prompt": prompt},
        ),
        graph(
            "Errors",
            "Refused and failed requests, for every model.",
            "reqps",
            {"{{code}}": rate("flotilla_router_errors_total", "code", IN_NAMESPACE)},
        ),
    ]
    pages = ratio(total("flotilla_kv_pages_used", BY_REPLICA), total("flotilla_kv_pages", BY_REPLICA))
    capacity: Row = [
        graph(
            "Running and waiting",
            "Waiting that lasts calls for more workers.",
            "short",
            {"{{model_name}} running": running, "{{model_name}} waiting": waiting},
            width=6,
        ),
        graph("KV use", "Pages that running sequences hold.", "percentunit", {REPLICA: pages}, width=6),
        graph("Prefix cache hits", "Of prompt tokens.", "percentunit", {MODEL: ratio(cached, prompt)}, width=6),
        graph(
            "Preemptions",
            "Sequences set aside for lack of KV pages.",
            "ops",
            {MODEL: rate("flotilla_preemptions_total")},
            width=6,
        ),
    ]
    rows = {"Now": now, "Latency": latency, "Traffic": traffic, "Capacity": capacity}
    return board("serving", "What clients get: latency, traffic and room to spare.", rows)


def cluster() -> Dashboard:
    def members(metric: str, by: str, where: str) -> str:
        """While the leader changes, two coordinators may report."""
        return f"sum by ({by}) (max by (namespace, {by}) ({metric}{{{where}}}))"

    def share_of_time(metric: str) -> str:
        return f"avg by ({BY_STAGE}) (rate({metric}{{{OF_MODEL}}}[$__rate_interval]))"

    workers = members("flotilla_workers", "pool, state", IN_NAMESPACE)
    serving_replicas = members("flotilla_model_replicas", "model", f'{OF_MODEL}, state="serving"')
    coordinators = f"sum(max by (namespace) (flotilla_coordinators{{{IN_NAMESPACE}}}))"
    routers = f'count(flotilla_router_errors_total{{{IN_NAMESPACE}, code="unavailable"}})'
    failed = f"sum({members('flotilla_model_failed', 'model', OF_MODEL)})"
    now: Row = [
        figure("Workers", "Registered with etcd.", "short", f"sum({workers})"),
        figure("Serving replicas", "Over all chosen models.", "short", f"sum({serving_replicas})"),
        figure("Coordinators", "Registered with etcd.", "short", coordinators),
        figure("Routers", "Those that Prometheus reaches.", "short", routers),
        figure("Failed models", "Their newest version cannot load.", "short", failed),
        figure("Cut off from etcd", "Processes.", "short", f"sum(1 - flotilla_etcd_connected{{{IN_NAMESPACE}}})"),
    ]
    membership: Row = [
        graph("Workers", "By pool and state.", "short", {"{{pool}} {{state}}": workers}),
        graph(
            "Replicas",
            "By state, beside the fewest that each model should have.",
            "short",
            {
                f"{MODEL} {{{{state}}}}": members("flotilla_model_replicas", "model, state", OF_MODEL),
                f"{MODEL} minimum": members("flotilla_model_min_replicas", "model", OF_MODEL),
            },
        ),
        graph(
            "Versions",
            "Processes of each. Two show during a rollout.",
            "short",
            {"{{version}}": total("flotilla_build_info", "version", IN_NAMESPACE)},
        ),
    ]
    stages: Row = [
        graph(
            "Step time",
            "The slowest stage sets a pipeline's pace.",
            "s",
            {
                f"{STAGE} p{percent}": quantile(percent / 100, "flotilla_stage_step_seconds", BY_STAGE)
                for percent in (50, 99)
            },
        ),
        graph(
            "Idle share",
            "Time with no step, or waiting for a neighbouring stage.",
            "percentunit",
            {STAGE: share_of_time("flotilla_stage_idle_seconds_total")},
        ),
        graph(
            "Collective time",
            "The share of time spent exchanging data within a tensor group.",
            "percentunit",
            {STAGE: share_of_time("flotilla_stage_collective_seconds_total")},
        ),
    ]
    steps = rate("flotilla_steps_total", BY_REPLICA)
    replicas: Row = [
        graph(
            "Sequences",
            "Routers keep replicas about even.",
            "short",
            {f"{REPLICA} {state}": total(f"flotilla_requests_{state}", BY_REPLICA) for state in ("running", "waiting")},
        ),
        graph("Steps", "Sent to the workers.", "ops", {REPLICA: steps}),
        graph(
            "Tokens in a step",
            "Prompt and output tokens, on average.",
            "short",
            {REPLICA: ratio(rate("flotilla_computed_tokens_total", BY_REPLICA), steps)},
        ),
    ]
    pause = ratio(*(rate(f"flotilla_router_resume_pause_seconds_{part}") for part in ("sum", "count")))
    faults: Row = [
        graph(
            "Epochs and failures a minute",
            "An epoch begins whenever a replica forms: after a failure, a move or a rollout.",
            "short",
            {
                f"{MODEL} epochs": f"60 * {rate('flotilla_epochs_total')}",
                f"{MODEL} {{{{kind}}}}": f"60 * {rate('flotilla_replica_failures_total', 'model, kind')}",
            },
        ),
        graph(
            "Resumes",
            "Sequences resumed a minute, and those that routers hold for want of a replica.",
            "short",
            {
                f"{MODEL} resumed": f"60 * {rate('flotilla_router_resumes_total')}",
                f"{MODEL} held": total("flotilla_router_held_sequences"),
            },
        ),
        graph("Pause at a resume", "From a lost replica to the next token, on average.", "s", {MODEL: pause}),
    ]
    rows = {"Now": now, "Members": membership, "Stages": stages, "Replicas": replicas, "Faults": faults}
    return board("cluster", "What the cluster is made of, how busy each stage is, and what has failed.", rows)


def experts() -> Dashboard:
    def over_mean(metric: str, by: str) -> str:
        """Each series over the mean of its layer."""
        tokens = rate(metric, f"model, layer, {by}")
        return f"{tokens} / ignoring ({by}) group_left clamp_min(avg without ({by}) ({tokens}), 1e-9)"

    load: Row = [
        heat_map(
            "Load of each expert rank",
            "Over its layer's mean. A step waits for the busiest rank.",
            "none",
            over_mean("flotilla_expert_rank_tokens_total", "rank"),
            f"{MODEL} layer {{{{layer}}}} rank {{{{rank}}}}",
            width=12,
        ),
        heat_map(
            "The hottest experts",
            "The 64 with the most tokens over their layer's mean. Redundant copies go to these.",
            "none",
            f"topk(64, {over_mean('flotilla_expert_tokens_total', 'expert')})",
            f"{MODEL} layer {{{{layer}}}} expert {{{{expert}}}}",
            width=12,
        ),
    ]
    imbalance = f"({BY_REPLICA}) (flotilla_expert_imbalance{{{OF_MODEL}}})"
    used, passes = (rate(f"flotilla_{name}_total", BY_REPLICA) for name in ("experts_used", "expert_layer_passes"))
    balance: Row = [
        graph(
            "Imbalance",
            "The busiest rank's recent load over the mean; 1 is even.",
            "short",
            {f"{REPLICA} mean layer": f"avg by {imbalance}", f"{REPLICA} worst layer": f"max by {imbalance}"},
        ),
        graph("Distinct experts", "That a layer runs in a step.", "short", {REPLICA: ratio(used, passes)}),
        graph(
            "Placement changes",
            "Layers that took a new placement, a minute, and those that have yet to.",
            "short",
            {
                f"{REPLICA} switched": f"60 * {rate('flotilla_expert_layers_switched_total', BY_REPLICA)}",
                f"{REPLICA} moving": total("flotilla_expert_layers_moving", BY_REPLICA),
            },
        ),
    ]
    rows = {"Load": load, "Balance": balance}
    return board("experts", "Where tokens go in models with experts. It is empty for dense ones.", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if a file differs, and write nothing")
    check = parser.parse_args().check
    for build in (serving, cluster, experts):
        path, text = FOLDER / f"{build.__name__}.json", JSONEncoder(sort_keys=True, indent=1).encode(build()) + "\n"
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            sys.exit(f"{path} is out of date; run python3 {sys.argv[0]}")


if __name__ == "__main__":
    main()
