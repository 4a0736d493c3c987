//! Several sequences that grow through scattered pages, for the tests of attention.

use flotilla_kernels::{Batch, Cross, Input, Inspect, PAGE_TOKENS, PageId, RopePositions, Sight, Span, StateId};

use crate::support::finish;

pub const SEQUENCES: usize = 5;
const PAGES_EACH: usize = 100;
/// The tokens that each sequence adds in each step: chunks that end inside pages and tiles, decoding beside
/// prompts, a first token alone, and sequences long enough to be split.
const STEPS: [[usize; SEQUENCES]; 7] = [
    [1, 15, 129, 700, 0],
    [1, 1, 2, 750, 256],
    [1, 1, 1, 1, 1],
    [0, 0, 0, 1, 0],
    [1, 1, 67, 33, 300],
    [1, 0, 1, 1, 1],
    [0, 0, 0, 0, 1],
];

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
    let (mut buffers, graph_size) = (widths.map(|width| backend.activations(width).unwrap()), 8);
    let scattered: Vec<_> = (0..SEQUENCES).map(pages_of).collect();
    let places: Vec<_> = (0..PAGES_EACH * PAGE_TOKENS).map(place).collect();
    let graph = (!backend.graph_sizes().is_empty()).then(|| {
        backend.begin(&Batch { graph_size: Some(graph_size), ..Batch::default() }).unwrap();
        attend(backend, &mut buffers).unwrap();
        backend.capture(|backend| attend(backend, &mut buffers)).unwrap()
    });
    let (ids, mut lengths) = ([0; 1024], [0; SEQUENCES]);
    let run_step = |(step, counts): (usize, &[usize; SEQUENCES])| {
        let mut spans = Vec::new();
        for (sequence, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let (position, pages) = (lengths[sequence], &scattered[sequence]);
            spans.push(Span {
                state: StateId(((sequence + 2) % SEQUENCES) as u32),
                rope: RopePositions::Listed(&places[position..][..count]),
                cross: Cross { pages, sights: &SIGHTS },
                ..Span::new(Input::Tokens(&ids[..count]), position, pages)
            });
            lengths[sequence] += count;
        }
        let positions: Vec<_> = spans.iter().flat_map(|span| span.position..span.position + span.tokens()).collect();
        let graph = graph.as_ref().filter(|_| positions.len() == spans.len());
        let unwritten = vec![f32::NAN; positions.len() * widths[BUFFERS - 1]];
        for (buffer, values) in buffers.iter_mut().zip(inputs(step as u64, &positions).into_iter().chain([unwritten])) {
            backend.write_activations(buffer, &values).unwrap();
        }
        backend.begin(&Batch { spans, outputs: Vec::new(), graph_size: graph.map(|_| graph_size) }).unwrap();
        match graph {
            Some(graph) => backend.replay(graph).unwrap(),
            None => attend(backend, &mut buffers).unwrap(),
        }
        finish(backend);
        backend.read_activations(&buffers[BUFFERS - 1], positions.len()).unwrap()
    };
    STEPS.iter().enumerate().map(run_step).collect()
}
