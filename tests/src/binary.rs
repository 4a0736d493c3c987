//! Finds the binary under test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

/// `FLOTILLA_BIN`, or else a build of the current sources.
pub(crate) fn path() -> &'static Path {
    static PATH: LazyLock<PathBuf> = LazyLock::new(|| env::var_os("FLOTILLA_BIN").map_or_else(build, PathBuf::from));
    &PATH
}

/// Cargo does not build another package's binary for our tests, so ask it to.
fn build() -> PathBuf {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // With `--tests`, features resolve as under `cargo test --workspace`, and no dependency is built twice.
    cargo.args(["build", "--workspace", "--bins", "--tests", "--quiet", "--message-format=json-render-diagnostics"]);
    if !cfg!(debug_assertions) {
        cargo.arg("--release");
    }
    // Some build scripts rerun when they see the variables that Cargo set for this test.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            cargo.env_remove(name);
        }
    }
    let output = cargo
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()
        .expect("cannot run cargo; set FLOTILLA_BIN to test a binary that is already built");
    assert!(output.status.success(), "flotilla does not build");
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .filter(|artifact| artifact["target"]["name"] == "flotilla" && artifact["profile"]["test"] == false)
        .find_map(|artifact| artifact["executable"].as_str().map(PathBuf::from))
        .expect("cargo reported no flotilla binary")
}
