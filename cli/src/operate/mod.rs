//! The commands that look at a running cluster, or change it.

pub mod adapter;
pub mod experts;
pub mod model;
pub mod orders;
pub mod status;
mod table;

/// For an error about a name that is not there.
fn known<'a>(kind: &str, names: impl Iterator<Item = &'a String>) -> String {
    const MOST: usize = 20;
    let names: Vec<_> = names.map(|name| format!("{name:?}")).collect();
    match names.len() {
        0 => format!("the cluster has no {kind}"),
        1..=MOST => format!("the cluster's {kind} are {}", names.join(", ")),
        _ => format!("`flotilla status` lists the cluster's {} {kind}", names.len()),
    }
}
