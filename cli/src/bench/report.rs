//! Turns timed runs into figures.

use std::time::Duration;

use serde::Serialize;

use super::measure::Run;
use super::workload::Workload;

/// Token counts are for one run. Throughput and wall time are medians of the runs, and percentiles pool them.
#[derive(Debug, Serialize)]
pub struct Summary {
    name: String,
    requests: usize,
    prompt_tokens: usize,
    output_tokens: usize,
    /// The most in any run.
    pub cached_tokens: usize,
    output_tokens_per_second: f64,
    wall_ms: f64,
    runs_wall_ms: Vec<f64>,
    first_token_ms: Option<Percentiles>,
    /// Between events. None if every answer came in one.
    inter_token_ms: Option<Percentiles>,
    /// Each request's mean after its first token, which holds even if the server puts several tokens in an event.
    per_output_token_ms: Option<Percentiles>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Percentiles {
    p50: f64,
    p90: f64,
    p99: f64,
    max: f64,
}

impl Percentiles {
    /// Interpolates between neighbours, as NumPy does.
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        let last = values.len().checked_sub(1)?;
        let at = |share: f64| {
            let place = share * last as f64;
            let (below, above) = (values[place.floor() as usize], values[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Some(Self { p50: at(0.5), p90: at(0.9), p99: at(0.99), max: values[last] })
    }
}

fn milliseconds(duration: Duration) -> f64 {
    duration.as_nanos() as f64 / 1e6
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    Percentiles::of(values).map_or(f64::NAN, |percentiles| percentiles.p50)
}

impl Summary {
    pub fn new(workload: &Workload, runs: &[Run]) -> Self {
        let output_tokens = workload.requests.iter().map(|lengths| lengths.output).sum();
        let walls = || runs.iter().map(|run| milliseconds(run.wall));
        let answers = || runs.iter().flat_map(|run| &run.answers);
        let gaps = answers().flat_map(|answer| answer.arrivals.windows(2).map(|pair| milliseconds(pair[1] - pair[0])));
        let paces = answers().filter_map(|answer| match answer.arrivals[..] {
            [first, .., last] => Some(milliseconds(last - first) / (answer.output_tokens - 1) as f64),
            _ => None,
        });
        let cached = runs.iter().map(|run| run.answers.iter().map(|answer| answer.cached_tokens).sum());
        Self {
            name: workload.name.clone(),
            requests: workload.requests.len(),
            prompt_tokens: workload.requests.iter().map(|lengths| lengths.prompt).sum(),
            output_tokens,
            cached_tokens: cached.max().unwrap_or(0),
            output_tokens_per_second: median(walls().map(|wall| 1000.0 * output_tokens as f64 / wall)),
            wall_ms: median(walls()),
            runs_wall_ms: walls().collect(),
            first_token_ms: Percentiles::of(answers().map(|answer| milliseconds(answer.arrivals[0]))),
            inter_token_ms: Percentiles::of(gaps),
            per_output_token_ms: Percentiles::of(paces),
        }
    }

    fn row(&self) -> [String; 7] {
        let spread = |percentiles: &Option<Percentiles>, digits| match percentiles {
            Some(Percentiles { p50, p90, p99, .. }) => format!("{p50:.digits$} / {p90:.digits$} / {p99:.digits$}"),
            None => "-".to_owned(),
        };
        [
            self.name.escape_debug().to_string(),
            self.requests.to_string(),
            self.runs_wall_ms.len().to_string(),
            format!("{:.1}", self.output_tokens_per_second),
            format!("{:.1}", self.wall_ms),
            spread(&self.first_token_ms, 1),
            spread(&self.inter_token_ms, 2),
        ]
    }
}

pub fn json(model: &str, summaries: &[Summary]) -> serde_json::Result<String> {
    serde_json::to_string_pretty(&serde_json::json!({"model": model, "workloads": summaries}))
}

pub fn table(summaries: &[Summary]) -> String {
    let header = [
        "workload",
        "requests",
        "runs",
        "output tok/s",
        "wall ms",
        "first token ms p50/90/99",
        "inter-token ms p50/90/99",
    ];
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(summaries.iter().map(Summary::row)).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let cell = |(column, text): (usize, &String)| match column {
        0 => format!("{text:<0$}", width(column)),
        _ => format!("  {text:>0$}", width(column)),
    };
    rows.iter().map(|row| row.iter().enumerate().map(cell).collect::<String>()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::super::measure::Answer;
    use super::super::workload::Lengths;
    use super::*;

    fn summary(output: usize, runs: &[&[u64]]) -> Summary {
        let workload =
            Workload { name: "w".to_owned(), requests: vec![Lengths { prompt: 9, output }], ..Workload::default() };
        let run = |times: &&[u64]| {
            let arrivals: Vec<_> = times.iter().copied().map(Duration::from_millis).collect();
            Run {
                wall: *arrivals.last().unwrap(),
                answers: vec![Answer { arrivals, output_tokens: output, cached_tokens: 0 }],
            }
        };
        Summary::new(&workload, &runs.iter().map(run).collect::<Vec<_>>())
    }

    #[test]
    fn percentiles_interpolate() {
        let percentiles = Percentiles::of([200.0, 0.0, 100.0].into_iter()).unwrap();
        assert_eq!(percentiles, Percentiles { p50: 100.0, p90: 180.0, p99: 198.0, max: 200.0 });
    }

    #[test]
    fn throughput_is_the_median_run_with_its_prefill() {
        let summary = summary(3, &[&[80, 90, 100], &[10, 20, 30], &[900, 1000]]);
        assert_eq!((summary.output_tokens_per_second, summary.wall_ms), (30.0, 100.0));
        assert_eq!(summary.first_token_ms.unwrap().p50, 80.0);
        assert_eq!(summary.inter_token_ms.unwrap().max, 100.0);
        assert_eq!(summary.per_output_token_ms.unwrap().max, 50.0);
    }

    #[test]
    fn a_single_token_has_no_inter_token_time() {
        assert_eq!(summary(1, &[&[250]]).row(), ["w", "1", "1", "4.0", "250.0", "250.0 / 250.0 / 250.0", "-"]);
    }
}
