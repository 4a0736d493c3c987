//! The hidden command that `serve` runs for each worker.

use std::{future, io, net::Ipv4Addr, thread};

use anyhow::Context;
use flotilla_worker::{Device, Options};
use tokio::net::TcpListener;

use crate::system;

pub const COMMAND: &str = "serve-worker";

#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    pub device: Device,
    #[arg(long)]
    pub device_sharers: usize,
    #[arg(long)]
    pub threads: Option<usize>,
}

impl Args {
    pub fn to_arguments(&self) -> Vec<String> {
        let mut arguments = vec![
            COMMAND.into(),
            format!("--device={}", self.device),
            format!("--device-sharers={}", self.device_sharers),
        ];
        arguments.extend(self.threads.map(|threads| format!("--threads={threads}")));
        arguments
    }
}

/// Prints its address, then serves until its standard input closes.
pub async fn run(args: Args) -> anyhow::Result<()> {
    // The parent holds the other end of the pipe, which closes however the parent dies.
    thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        system::exit_at_once()
    });
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot open a worker's port")?;
    crate::announce(listener.local_addr()?);
    let options = Options { device_sharers: args.device_sharers, threads: args.threads, ..Options::new(args.device) };
    Ok(flotilla_worker::serve(listener, options, future::pending()).await?)
}
