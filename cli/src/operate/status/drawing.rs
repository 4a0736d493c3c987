//! A report, drawn for people.

use flotilla_cluster::report::{Encoder, Model, Rank, Replica, Report};
use flotilla_coordinator::planner::size;

use crate::operate::table::{self, printable};

const BAR_CELLS: usize = 16;
const SHORT_COMMIT: usize = 10;

pub fn cluster(report: &Report) -> String {
    let mut sections = vec![vec![format!(
        "Cluster {}: {}, {}, {}",
        report.cluster,
        counted(report.models.len(), "model"),
        counted(report.workers.len(), "worker"),
        report.leader.as_ref().map_or("no coordinator leads".to_owned(), |leader| format!("led by {leader}")),
    )]];
    for model in &report.models {
        let replicas: Vec<_> = report.replicas.iter().filter(|replica| replica.model == model.name).collect();
        let mut lines = vec![
            format!(
                "{}  {}  {} serving (wants {})  pool {}",
                model.name,
                model.state,
                counted(model.serving_replicas, "replica"),
                wanted(model),
                model.pool
            ),
            format!("│  {}", checkpoint(model)),
        ];
        lines
            .extend(model.missing_bytes.filter(|&bytes| bytes > 0).map(|bytes| format!("│  missing: {}", size(bytes))));
        lines.extend(model.error.iter().map(|error| format!("│  {error}")));
        lines.extend(branches(&replicas, model.commit.as_deref(), report));
        sections.push(lines);
    }
    let removed: Vec<_> =
        report.replicas.iter().filter(|it| report.models.iter().all(|model| model.name != it.model)).collect();
    if !removed.is_empty() {
        sections.push([vec!["Of removed models".to_owned()], branches(&removed, None, report)].concat());
    }
    sections.extend([workers(report), coordinators(report)].into_iter().filter(|table| table.len() > 1));
    let section = |lines: Vec<String>| lines.iter().map(|line| printable(line)).collect::<Vec<_>>().join("\n");
    sections.into_iter().map(section).collect::<Vec<_>>().join("\n\n")
}

pub fn model_list(models: &[Model]) -> String {
    let rows = models.iter().map(|model| {
        let (name, state, pool) = (model.name.clone(), model.state.to_owned(), model.pool.clone());
        let error = model.error.clone().unwrap_or_default();
        vec![name, state, model.serving_replicas.to_string(), wanted(model), pool, checkpoint(model), error]
    });
    table::with_heading(&["MODEL", "STATE", "SERVING", "WANTS", "POOL", "CHECKPOINT"], rows).join("\n")
}

fn branches(replicas: &[&Replica], model_commit: Option<&str>, report: &Report) -> Vec<String> {
    if replicas.is_empty() {
        return vec!["└─ no replicas".to_owned()];
    }
    let mut lines = Vec::new();
    for (index, replica) in replicas.iter().enumerate() {
        let (fork, trunk) = if index + 1 == replicas.len() { ("└─", "  ") } else { ("├─", "│ ") };
        let Replica { id, state, tp, pp, ep, attention_groups, epoch, coordinator, .. } = replica;
        let groups =
            if *attention_groups > 1 { format!("{attention_groups} attention groups × ") } else { String::new() };
        let experts = if *ep > 1 { format!(", ep {ep}") } else { String::new() };
        let mut title =
            format!("{fork} {id}  {state}  {groups}tp {tp} × pp {pp}{experts}  epoch {epoch}  on {coordinator}");
        title.extend(replica.sequences.map(|count| format!("  {}", counted(count as usize, "sequence"))));
        let other_commit = replica.commit.as_deref().filter(|&commit| Some(commit) != model_commit);
        title.extend(other_commit.map(|commit| format!("  at {}", short(commit))));
        title.extend(replica.cordoned.then_some("  cordoned"));
        lines.push(title);
        let ranks = replica.ranks.iter().map(|rank| rank_row(rank, replica, report));
        let mut details = table::lines(ranks.chain(replica.encoders.iter().map(|it| encoder_row(it, report))));
        details.extend(replica.experts.iter().map(|experts| experts.text(*ep)));
        details.extend(Some(&replica.reason).filter(|it| !it.is_empty()).map(|it| format!("last formed: {it}")));
        details.extend(replica.error.iter().map(|error| format!("failed: {error}")));
        lines.extend(details.iter().map(|detail| format!("{trunk}   {detail}")));
    }
    lines
}

fn rank_row(rank: &Rank, replica: &Replica, report: &Report) -> Vec<String> {
    let ([first, end], layers) = (rank.layers, replica.ranks.last().map_or(0, |last| last.layers[1]));
    let (bar, range) = match rank.rank {
        0 => (bar(first, end, layers), format!("layers {first}-{}", end.saturating_sub(1))),
        _ => Default::default(),
    };
    let joint = match (rank.rank == 0, rank.rank + 1 == replica.tp as usize * replica.attention_groups as usize) {
        (true, true) => '─',
        (true, false) => '┬',
        (false, false) => '├',
        (false, true) => '└',
    };
    let activity = match (rank.done_bytes.zip(rank.total_bytes), rank.last_step) {
        (Some((done, total)), _) => {
            format!("{}% of {}", u128::from(done) * 100 / u128::from(total), size(total))
        }
        (None, Some(step)) if step > 0 => format!("step {step}"),
        _ => String::new(),
    };
    let place = place(&rank.worker, report);
    vec![bar, range, format!("{joint} {}", rank.worker), place, rank.phase.replace('_', " "), activity]
}

fn encoder_row(Encoder { worker, phase, error, .. }: &Encoder, report: &Report) -> Vec<String> {
    let (phase, error) = (phase.replace('_', " "), error.clone().unwrap_or_default());
    vec![String::new(), "encoder".to_owned(), format!("─ {worker}"), place(worker, report), phase, error]
}

fn place(worker: &str, report: &Report) -> String {
    let worker = report.workers.iter().find(|it| it.id == worker);
    worker.map(|worker| format!("{} {}", worker.host, worker.device)).unwrap_or_default()
}

/// Fills the cells that hold any of these layers.
fn bar(first: usize, end: usize, layers: usize) -> String {
    let holds = |cell: usize| {
        first.saturating_mul(BAR_CELLS) < (cell + 1).saturating_mul(layers)
            && cell.saturating_mul(layers) < end.saturating_mul(BAR_CELLS)
    };
    (0..BAR_CELLS).map(|cell| if holds(cell) { '█' } else { '·' }).collect()
}

fn workers(report: &Report) -> Vec<String> {
    let rows = report.workers.iter().map(|worker| {
        let texts =
            [&worker.id, &worker.host, &worker.device, &size(worker.memory_bytes), &worker.pool].map(Clone::clone);
        let (replica, error) =
            (worker.replica.clone().unwrap_or("-".to_owned()), worker.error.clone().unwrap_or_default());
        [&texts[..], &[worker.address.clone(), worker.state.replace('_', " "), replica, error]].concat()
    });
    table::with_heading(&["WORKER", "HOST", "DEVICE", "MEMORY", "POOL", "ADDRESS", "STATE", "REPLICA"], rows)
}

fn coordinators(report: &Report) -> Vec<String> {
    let rows = report.coordinators.iter().map(|coordinator| {
        let role = match coordinator {
            _ if coordinator.draining => "draining",
            _ if coordinator.leader => "leader",
            _ => "follower",
        };
        let replicas = report.replicas.iter().filter(|replica| replica.coordinator == coordinator.id).count();
        vec![coordinator.id.clone(), coordinator.address.clone(), role.to_owned(), replicas.to_string()]
    });
    table::with_heading(&["COORDINATOR", "ADDRESS", "ROLE", "REPLICAS"], rows)
}

fn wanted(model: &Model) -> String {
    match (model.min_replicas, model.max_replicas) {
        (least, None) => format!("{least} or more"),
        (least, Some(most)) if least == most => least.to_string(),
        (least, Some(most)) => format!("{least} to {most}"),
    }
}

fn checkpoint(model: &Model) -> String {
    model.commit.as_ref().map_or(model.source.clone(), |commit| format!("{}@{}", model.source, short(commit)))
}

fn short(commit: &str) -> &str {
    commit.get(..SHORT_COMMIT).unwrap_or(commit)
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
