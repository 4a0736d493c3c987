//! An OCR job: many full-size pages at once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use flotilla_tests::{Checkpoint, Server};
use futures::{StreamExt, stream};
use image::{GrayImage, ImageFormat, Luma};
use serde_json::json;

use super::{ask, picture, text};

/// A4 at 200 dots an inch.
const PAGE: (u32, u32) = (1654, 2339);
const PAGE_TOKENS: u64 = 59 * 84;
const PAGES: u32 = 200;
const CONCURRENCY: usize = 64;
const MIB: u64 = 1 << 20;

/// Lines of word-like blocks, which differ from page to page.
fn page(number: u32) -> Vec<u8> {
    let mut page = GrayImage::from_pixel(PAGE.0, PAGE.1, Luma([255]));
    for (y, row) in page.chunks_mut(PAGE.0 as usize).enumerate().filter(|(y, _)| y % 40 < 20) {
        for (x, word) in row.chunks_mut(50).enumerate() {
            word.fill(((number << 16 | ((y / 40) << 8 | x) as u32).wrapping_mul(2_654_435_761) >> 24) as u8);
        }
    }
    let mut file = std::io::Cursor::new(Vec::new());
    page.write_to(&mut file, ImageFormat::Png).unwrap();
    file.into_inner()
}

/// All pages are 2.2 GiB of pixels, and those in flight 0.7 GiB.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "it computes for several minutes"]
async fn two_hundred_pages_run_in_bounded_memory() {
    check_job("").await;
}

pub async fn check_job(device: &str) {
    // One text layer with one head, and a tower that attends in windows, keep the arithmetic within a CPU's reach.
    let checkpoint = Checkpoint::of("qwen2_5_vl.published");
    let mut tower = checkpoint.json("config.json")["vision_config"].take();
    tower["fullatt_block_indexes"] = json!([]);
    checkpoint
        .set("config.json", json!({"vision_config": tower, "num_hidden_layers": 1, "max_position_embeddings": 8192}));
    checkpoint.set("config.json", json!({"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}));
    let flags =
        "--load-format dummy --max-pixels 4m --kv-pages 2048 --decoding-memory 256MiB --media-cache-memory 128MiB";
    let server = Server::start(&checkpoint, &format!("{flags} {device}")).await;
    let processes = [("router and coordinator", server.process), ("worker", server.workers[0])];
    let most = [0, 0].map(AtomicU64::new);
    let peaks = || {
        [0, 1].map(|index| {
            let now = processes[index].1.mapped_bytes() / MIB;
            most[index].fetch_max(now, Ordering::Relaxed).max(now)
        })
    };
    let watch = async || loop {
        peaks();
        tokio::time::sleep(Duration::from_millis(5)).await;
    };

    let read = async |number| {
        let file = tokio::task::spawn_blocking(move || page(number)).await.unwrap();
        // A page waits for all those ahead of it, which may take longer than the harness allows a reply.
        let request = server
            .request_with(flotilla_tests::CHAT, ask(&[picture(&file), text("Read it.")], json!({"max_tokens": 8})));
        let reply: serde_json::Value = request.send().await.unwrap().json().await.unwrap();
        assert!(reply["usage"]["prompt_tokens"].as_u64().is_some_and(|tokens| tokens > PAGE_TOKENS), "{reply}");
    };
    let (start, idle) = (Instant::now(), peaks());
    let mut job = stream::iter(0..PAGES).map(read).buffer_unordered(CONCURRENCY);
    let both_halves = async {
        job.by_ref().take(PAGES as usize / 2).count().await;
        let halfway = peaks();
        job.count().await;
        halfway
    };
    let halfway = tokio::select! { halfway = both_halves => halfway, never = watch() => never };

    println!("{PAGES} pages took {:.0?}", start.elapsed());
    for (index, peak) in peaks().into_iter().enumerate() {
        let (name, idle, halfway) = (processes[index].0, idle[index], halfway[index]);
        println!("{name}: {idle} MiB idle, at most {halfway} MiB by page 100, and {peak} MiB by the end");
        assert!(peak <= halfway + halfway / 5, "the {name} keeps growing");
        assert!(peak - idle < 700, "the {name} needs as much as the pixels in flight");
    }
}
