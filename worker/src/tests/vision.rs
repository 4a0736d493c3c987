//! Pictures give the same answers however the tower is placed and the work is cut. The black-box tests compare one
//! such way with the reference.

use flotilla_kernels::cpu::{CpuBackend, CpuOptions};
use flotilla_kernels::{Capacity, Dtype, noise};
use flotilla_models::{Architecture, MediaShape, StageRank, TensorRank, Vision};
use flotilla_proto::internal::*;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::checkpoint::saved;
use super::replica::*;
use crate::loader::Loader;
use crate::vision;

const CONTEXT: u32 = PAGES * 16;

/// Three heads, which neither two nor four ranks divide, and a feature for the second of three stages.
fn deepstack() -> Value {
    json!({
        "model_type": "qwen3_vl", "max_position_embeddings": CONTEXT, "rope_scaling": {"mrope_section": [2, 1, 1]},
        "vision_config": {
            "hidden_size": 24, "num_heads": 3, "intermediate_size": 20, "depth": 2, "patch_size": 1,
            "spatial_merge_size": 8, "num_position_embeddings": 9, "deepstack_visual_indexes": [0, 1],
        },
    })
}

struct Scene {
    folder: TempDir,
    vision: Vision,
    /// Each with its pixels.
    media: Vec<(Media, Vec<u8>)>,
    tokens: u32,
}

impl Scene {
    fn new(family: Value) -> Self {
        let folder = saved(family, |_| {});
        let config = std::fs::read_to_string(folder.path().join("config.json")).unwrap();
        let vision = Architecture::from_config_json(&config).unwrap().vision.unwrap();
        Self { folder, vision, media: Vec::new(), tokens: 1 }
    }

    /// Each of its pieces comes after a token of text.
    fn show(&mut self, shape: MediaShape, pixels: Vec<u8>) {
        let (rows, pieces) = (self.vision.feature_rows(shape) as u32, self.vision.pieces(shape) as u32);
        let mut piece = |_| {
            let range = TokenRange { start: self.tokens, end: self.tokens + rows / pieces };
            self.tokens = range.end + 1;
            range
        };
        let media = Media {
            id: self.media.len() as u64 + 1,
            rows,
            ranges: (0..pieces).map(&mut piece).collect(),
            frames: shape.frames as u32,
            height: shape.height as u32,
            width: shape.width as u32,
            mean: vec![120.0; 3],
            std: vec![60.0; 3],
            ..Media::default()
        };
        self.media.push((media, pixels));
    }

    /// The logprobs of the prompt, which is run `chunk` tokens at a time.
    async fn score(&self, tower: Tower, stages: usize, ranks: usize, chunk: u32) -> Vec<f32> {
        let load = Load { tower: tower.into(), max_model_len: CONTEXT, ..load(self.folder.path()) };
        let workers = start_workers(stages * ranks).await;
        let mut replica = Replica::form(&workers, 1, &load, stages).await;
        for (address, (media, pixels)) in
            workers[..ranks].iter().flat_map(|at| self.media.iter().map(move |it| (at, it)))
        {
            let content = Some(Content { form: Form::Pixels.into(), data: pixels.clone().into() });
            let request = StashRequest { epoch: Some(replica.streams[0].epoch), id: media.id, content };
            flotilla_cluster::rpc::worker_client(address).unwrap().stash(request).await.unwrap();
        }
        let media: Vec<_> = self.media.iter().map(|(media, _)| media.clone()).collect();
        replica.encode(media.clone()).await;

        let prompt: Vec<u32> = (0..self.tokens).map(|index| index * 7 % 100).collect();
        let sampling = Sampling { prompt_logprobs: Some(0), ..greedy() };
        let mut admitted = vec![Admission { media, pages: (0..PAGES).collect(), ..admission(0, &prompt, sampling) }];
        let mut logprobs = Vec::new();
        for start in (0..self.tokens).step_by(chunk as usize) {
            let done = replica.run(batch(std::mem::take(&mut admitted), &[(0, chunk.min(self.tokens - start))])).await;
            logprobs.extend(done.logprobs.iter().flat_map(|slot| &slot.prompt).map(|token| token.logprob));
        }
        assert_eq!(logprobs.len(), self.tokens as usize - 1);
        logprobs
    }
}

fn static_noise(seed: u64, shape: MediaShape) -> Vec<u8> {
    let bytes = 3 * shape.frames * shape.height * shape.width;
    (0..bytes as u64).map(|index| (128.0 + 50.0 * noise::normal(seed, index)) as u8).collect()
}

fn distance(left: &[f32], right: &[f32]) -> f32 {
    left.iter().zip(right).map(|(left, right)| (left - right).abs()).fold(0.0, f32::max)
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_placement_of_the_tower_and_every_chunk_size_agree() {
    let mut scene = Scene::new(deepstack());
    for (seed, (frames, height, width)) in (0..).zip([(1, 16, 24), (3, 8, 16), (1, 24, 8)]) {
        let shape = MediaShape { frames, height, width };
        scene.show(shape, static_noise(seed, shape));
    }
    let alone = scene.score(Tower::Split, 1, 1, 48).await;
    for (tower, stages, ranks, chunk) in [(Tower::Split, 1, 4, 1), (Tower::Whole, 3, 2, 4), (Tower::Split, 3, 1, 5)] {
        let other = scene.score(tower, stages, ranks, chunk).await;
        assert!(distance(&alone, &other) < 1e-3, "{tower:?} in {stages} stages of {ranks}, {chunk} tokens a step");
    }
    scene.media[2].1.reverse();
    assert!(distance(&alone, &scene.score(Tower::Split, 1, 1, 48).await) > 0.01);
}

#[test]
fn a_video_has_the_same_features_in_one_pass_and_in_several() {
    let (mut scene, shape) = (Scene::new(deepstack()), MediaShape { frames: 69, height: 8, width: 16 });
    scene.show(shape, static_noise(1, shape));
    let (vision, (media, pixels)) = (&scene.vision, &scene.media[0]);
    let rows = vision.pieces(shape) * vision.piece_rows(shape);
    assert!(vision.most_rows(0) < rows);
    let [several, one] = [0, rows].map(|most_pixels| {
        let capacity = Capacity { tokens: 1, sequences: 1, context: 1, vocabulary: 0 };
        let mut cpu = CpuBackend::new(capacity, CpuOptions { threads: 1, ..CpuOptions::default() }).unwrap();
        let loader = Loader::dummy(None, StageRank::ALONE);
        let mut tower = vision::Tower::load(&mut cpu, &loader, vision, TensorRank::ALONE, most_pixels).unwrap();
        Dtype::F32.widen(&tower.encode(&mut cpu, None, media, pixels, None).unwrap().data).collect::<Vec<_>>()
    });
    assert_eq!([several.len(), one.len()], [70 * vision.feature_width(); 2]);
    assert!(distance(&several, &one) < 1e-5);
    assert!(distance(&one, &one[vision.feature_width()..]) > 1e-3);
}
