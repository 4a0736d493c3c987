use super::{CONTEXT, assert_close, backend, dot, norm, normalised, random, sigmoid};
use crate::cpu::CpuBackend;
use crate::{Backend, Batch, DeltaShape, DeltaWeights, Input, Inspect, NormKind, PageId, Span, StateId};

const SHAPES: [DeltaShape; 3] = [
    DeltaShape { key_heads: 2, value_heads: 6, key_size: 21, value_size: 37, taps: 4 },
    DeltaShape { key_heads: 3, value_heads: 3, key_size: 32, value_size: 8, taps: 2 },
    DeltaShape { key_heads: 1, value_heads: 1, key_size: 4, value_size: 5, taps: 1 },
];

struct Layer {
    cpu: CpuBackend,
    shape: DeltaShape,
    weights: DeltaWeights<CpuBackend>,
    pool: <CpuBackend as Backend>::StatePool,
}

impl Layer {
    fn new(shape: DeltaShape) -> Self {
        let rates = random(3, shape.value_heads).into_iter().map(|value| 0.1 * value.exp());
        let weights = DeltaWeights {
            convolution: random(2, shape.taps * shape.channels()),
            decay: rates.chain(random(4, shape.value_heads)).collect(),
            norm: norm(NormKind::Rms, 5, shape.value_size),
        };
        let mut cpu = backend();
        let kernel = cpu.delta(shape).unwrap();
        Self { pool: cpu.state_pool(&kernel, 3).unwrap(), cpu, shape, weights }
    }

    /// Each span is its state, its position and its projected rows.
    fn run(&mut self, spans: &[(u32, usize, &[f32])]) -> crate::Result<Vec<f32>> {
        let (width, tokens, pages) = (self.shape.input_width(), [0; CONTEXT], [PageId(0); 6]);
        let span = |&(state, position, rows): &(u32, usize, &[f32])| Span {
            state: StateId(state),
            ..Span::new(Input::Tokens(&tokens[..rows.len() / width]), position, &pages)
        };
        self.cpu.begin(&Batch { spans: spans.iter().map(span).collect(), ..Batch::default() })?;
        let rows: Vec<f32> = spans.iter().flat_map(|span| span.2).copied().collect();
        let (mut projected, mut out) = (self.cpu.activations(width)?, self.cpu.activations(self.shape.output_width())?);
        self.cpu.write_activations(&mut projected, &rows)?;
        self.cpu.recur(&self.shape, &self.weights, &mut projected, &mut self.pool, &mut out)?;
        self.cpu.read_activations(&out, rows.len() / width)
    }

    fn by_definition(&self, rows: &[f32]) -> Vec<f32> {
        let (shape @ DeltaShape { key_heads, value_heads, key_size, value_size, taps }, weights) =
            (self.shape, &self.weights);
        let rows: Vec<&[f32]> = rows.chunks(shape.input_width()).collect();
        let silu = |x: f32| x * sigmoid(x);
        // For each head and each element of a value, a vector as long as a key.
        let mut states = vec![vec![vec![0.0; key_size]; value_size]; value_heads];
        let mut out = Vec::new();
        for (token, row) in rows.iter().enumerate() {
            let channel = |channel: usize| {
                let weight = |back: usize| weights.convolution[(taps - 1 - back) * shape.channels() + channel];
                silu((0..taps.min(token + 1)).map(|back| weight(back) * rows[token - back][channel]).sum())
            };
            let unit = |head: usize| -> Vec<f32> {
                let vector: Vec<f32> = (head * key_size..(head + 1) * key_size).map(channel).collect();
                vector.iter().map(|element| element / (dot(&vector, &vector) + 1e-6).sqrt()).collect()
            };
            let (gates, scalars) = row[shape.channels()..].split_at(shape.output_width());
            for (head, state) in states.iter_mut().enumerate() {
                let [query, key] = [0, key_heads].map(|first| unit(first + head * key_heads / value_heads));
                let step = (scalars[value_heads + head] + weights.decay[value_heads + head]).exp().ln_1p();
                let mut read = Vec::new();
                for (element, stored) in state.iter_mut().enumerate() {
                    stored.iter_mut().for_each(|stored| *stored *= (-weights.decay[head] * step).exp());
                    let error = channel(2 * key_heads * key_size + head * value_size + element) - dot(stored, &key);
                    stored
                        .iter_mut()
                        .zip(&key)
                        .for_each(|(stored, key)| *stored += sigmoid(scalars[head]) * error * key);
                    read.push(dot(stored, &query) / (key_size as f32).sqrt());
                }
                let gated = normalised(&read, &weights.norm).into_iter().zip(&gates[head * value_size..]);
                out.extend(gated.map(|(value, &gate)| value * silu(gate)));
            }
        }
        out
    }
}

#[test]
fn it_equals_the_definition_in_any_chunks_and_starts_afresh_in_a_used_state() {
    for shape in SHAPES {
        let (mut layer, width) = (Layer::new(shape), shape.input_width());
        let rows = random(1, CONTEXT * width);
        let whole = layer.run(&[(0, 0, &rows)]).unwrap();
        assert_close(&whole, &layer.by_definition(&rows), 2e-4);

        layer.run(&[(1, 0, &vec![f32::NAN; 5 * width])]).unwrap();
        let chunk = |cut: &[usize]| layer.run(&[(1, cut[0], &rows[cut[0] * width..cut[1] * width])]).unwrap();
        assert_eq!([0, 1, 3, 4, 16, 81, 82, CONTEXT].windows(2).flat_map(chunk).collect::<Vec<_>>(), whole);
    }
}

#[test]
fn a_copy_of_a_state_goes_on_apart_from_its_original() {
    let (mut layer, width) = (Layer::new(SHAPES[0]), SHAPES[0].input_width());
    let [shared, one, other] = [(1, 16), (6, 1), (7, 9)].map(|(seed, tokens)| random(seed, tokens * width));
    layer.run(&[(2, 0, &shared)]).unwrap();
    layer.cpu.copy_state(&mut layer.pool, StateId(2), StateId(0)).unwrap();
    let together = layer.run(&[(0, 16, &one), (2, 16, &other)]).unwrap();

    let ending = |rest: &[f32]| layer.by_definition(&[&shared, rest].concat()).split_off(16 * SHAPES[0].output_width());
    assert_close(&together, &[ending(&one), ending(&other)].concat(), 2e-4);
}

#[test]
fn a_state_outside_the_pool_is_an_error() {
    let mut layer = Layer::new(SHAPES[2]);
    let error = layer.run(&[(3, 0, &random(1, SHAPES[2].input_width()))]).unwrap_err();
    assert!(error.to_string().contains("state 3 is outside a pool of 3"), "{error}");
    assert!(layer.cpu.copy_state(&mut layer.pool, StateId(0), StateId(3)).is_err());
}
