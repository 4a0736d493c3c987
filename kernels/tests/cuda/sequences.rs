//! Several sequences that grow through scattered pages, for the tests of attention.

use flotilla_kernels::{
    Batch, Cross, Drafting, Input, Inspect, PAGE_TOKENS, PageId, RopePositions, Sight, Span, StateId,
};

use crate::support::finish;

pub const SEQUENCES: usize = 5;
const PAGES_EACH: usize = 100;
/// The tokens that each sequence adds in each step: chunks that end inside pages and tiles, decoding beside
/// prompts, a first token alone, and sequences long enough to be split.
const STEPS: [[usize; SEQUENCES]; 13] = [
    [1, 15, 129, 700, 0],
    [1, 1, 2, 750, 256],
    [1, 1, 1, 1, 1],
    [0, 0, 0, 1, 0],
    [1, 1, 67, 33, 300],
    [1, 0, 1, 1, 1],
    [0, 0, 0, 0, 1],
    [5, 4, 2, 0, 5],
    [3, 0, 5, 5, 1],
    [1, 5, 70, 4, 2],
    [1, 1, 1, 1, 1],
    [5, 5, 0, 5, 0],
    [1, 1, 1, 1, 1],
];
/// The spans of these steps hold drafts, of which some are then taken back.
const DRAFTING_STEPS: [usize; 4] = [7, 8, 9, 11];
/// Tell the back end before making what [`grow`] runs.
pub const DRAFTS: usize = 4;

pub const PAGES: usize = SEQUENCES * PAGES_EACH;

/// Cross-attention's keys in each sequence, which lie in the same pages as its tokens do in other pools.
pub const CROSS_KEYS: usize = 1333;
/// Runs of one token and of several tiles, with keys that begin and end inside pages, and with none.
const SIGHTS: [Sight; 6] = [
    Sight { position: 1, keys: 0..CROSS_KEYS, fed: false },
    Sight { position: 4, keys: 5..6, fed: true },
    Sight { position: 5, keys: 9..9, fed: true },
    Sight { position: 16, keys: 37..300, fed: true },
    Sight { position: 400, keys: 300..CROSS_KEYS, fed: true },
    Sight { position: 1451, keys: 0..1300, fed: false },
];

pub fn pages_of(sequence: usize) -> Vec<PageId> {
    (0..PAGES_EACH).map(|page| PageId(((sequence * PAGES_EACH + page) * 77 % PAGES) as u32)).collect()
}

fn kept(step: usize, sequence: usize) -> usize {
    match STEPS[step][sequence] {
        count if DRAFTING_STEPS.contains(&step) && (1..=1 + DRAFTS).contains(&count) => {
            count - (step + sequence) % count
        }
        count => count,
    }
}

/// After the last step.
pub fn length_of(sequence: usize) -> usize {
    (0..STEPS.len()).map(|step| kept(step, sequence)).sum()
}

/// Where a token lies on rope's axes.
pub fn place(position: usize) -> [u32; 3] {
    [position, position * 3 % 50, position / 7].map(|along| along as u32)
}

pub fn rope_table(head_size: usize) -> Vec<f32> {
    let angle = |index: usize| (index / (head_size / 2)) as f32 * 0.8f32.powi((index % (head_size / 2)) as i32);
    (0..PAGES_EACH * PAGE_TOKENS * head_size / 2).flat_map(|index| [angle(index).cos(), angle(index).sin()]).collect()
}

/// Each step's output. `inputs` gives the values of all buffers but the last, from a step's number and its rows'
/// positions, and `attend` computes the last. Where the back end has graphs, the decode steps replay one that was
/// recorded empty.
pub fn grow<B: Inspect, const BUFFERS: usize>(
    backend: &mut B,
    widths: [usize; BUFFERS],
    mut inputs: impl FnMut(u64, &[usize]) -> Vec<Vec<f32>>,
    mut attend: impl FnMut(&mut B, &mut [B::Activations; BUFFERS]) -> flotilla_kernels::Result<()>,
) -> Vec<Vec<f32>> {
    let (mut buffers, graph_size) = (widths.map(|width| backend.activations(width).unwrap()), 16);
    let scattered: Vec<_> = (0..SEQUENCES).map(pages_of).collect();
    let places: Vec<_> = (0..PAGES_EACH * PAGE_TOKENS).map(place).collect();
    let drafting = |short_spans| Drafting { short_spans, sources: Vec::new() };
    let graphs = (!backend.graph_sizes().is_empty()).then(|| {
        [false, true].map(|short_spans| {
            let empty = Batch { graph_size: Some(graph_size), drafting: drafting(short_spans), ..Batch::default() };
            backend.begin(&empty).unwrap();
            attend(backend, &mut buffers).unwrap();
            let graph = backend.capture(|backend| attend(backend, &mut buffers)).unwrap();
            finish(backend);
            graph
        })
    });
    let (ids, mut lengths) = ([0; 1024], [0; SEQUENCES]);
    let run_step = |(step, counts): (usize, &[usize; SEQUENCES])| {
        let (mut spans, short_spans) = (Vec::new(), DRAFTING_STEPS.contains(&step));
        let longest = if short_spans { 1 + DRAFTS } else { 1 };
        for (sequence, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let (position, pages) = (lengths[sequence], &scattered[sequence]);
            spans.push(Span {
                state: StateId(((sequence + 2) % SEQUENCES) as u32),
                rope: RopePositions::Listed(&places[position..][..count]),
                cross: Cross { pages, sights: &SIGHTS },
                ..Span::new(Input::Tokens(&ids[..count]), position, pages)
            });
            lengths[sequence] += kept(step, sequence);
        }
        let positions: Vec<_> = spans.iter().flat_map(|span| span.position..span.position + span.tokens()).collect();
        let graphs = graphs.as_ref().filter(|_| counts.iter().all(|&count| count <= longest));
        let graph = graphs.map(|graphs| &graphs[usize::from(short_spans)]);
        let unwritten = vec![f32::NAN; positions.len() * widths[BUFFERS - 1]];
        for (buffer, values) in buffers.iter_mut().zip(inputs(step as u64, &positions).into_iter().chain([unwritten])) {
            backend.write_activations(buffer, &values).unwrap();
        }
        backend
            .begin(&Batch {
                spans,
                graph_size: graph.map(|_| graph_size),
                drafting: drafting(short_spans),
                ..Batch::default()
            })
            .unwrap();
        match graph {
            Some(graph) => backend.replay(graph).unwrap(),
            None => attend(backend, &mut buffers).unwrap(),
        }
        finish(backend);
        backend.read_activations(&buffers[BUFFERS - 1], positions.len()).unwrap()
    };
    STEPS.iter().enumerate().map(run_step).collect()
}
