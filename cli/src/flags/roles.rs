//! Flags that `serve` shares with the roles of a cluster.

use std::time::Duration;

use flotilla_router::Listeners;

use super::{DeviceChoice, limits::LimitFlags, public::PublicFlags, values};

#[derive(clap::Args)]
pub struct RouterFlags {
    /// The address to listen on; 0.0.0.0 is every interface
    #[arg(long, env = "FLOTILLA_HOST", default_value = "127.0.0.1")]
    host: String,

    /// The HTTP port; 0 picks a free one
    #[arg(long, env = "FLOTILLA_PORT", default_value_t = 8000)]
    port: u16,

    /// The gRPC port; 0 picks a free one
    #[arg(long, env = "FLOTILLA_GRPC_PORT", value_name = "PORT", default_value_t = 8001)]
    grpc_port: u16,

    #[command(flatten)]
    pub limits: LimitFlags,
    #[command(flatten)]
    security: PublicFlags,
}

impl RouterFlags {
    /// The open ports, and how to tell a user of them.
    pub async fn bind(&self) -> anyhow::Result<(Listeners, String)> {
        let mut listeners = Listeners::bind(&self.host, self.port, self.grpc_port).await?;
        self.security.guard(&mut listeners)?;
        let addresses =
            format!("{}://{} (gRPC {})", self.security.scheme(), listeners.http_address(), listeners.grpc_address());
        Ok((listeners, addresses))
    }
}

#[derive(clap::Args)]
pub struct DeviceFlags {
    /// auto, cpu, cuda, or a GPU for each worker, such as cuda:0,1
    #[arg(long, env = "FLOTILLA_DEVICE", default_value = "auto")]
    pub device: DeviceChoice,

    /// Threads for each CPU worker [default: its share of the cores]
    #[arg(long, env = "FLOTILLA_THREADS", value_name = "N", value_parser = values::count::<1, 1024>)]
    pub threads: Option<u32>,
}

#[derive(clap::Args)]
pub struct StepFlags {
    /// How long a step may take before its worker counts as stuck [default: 60s on a GPU, 15m on the CPU]
    #[arg(long, env = "FLOTILLA_STEP_TIMEOUT", value_name = "TIME", value_parser = values::duration)]
    pub step_timeout: Option<Duration>,

    /// How often to consider moving experts between ranks to even out their load, or off
    #[arg(long, env = "FLOTILLA_REBALANCE_INTERVAL", value_name = "TIME", value_parser = values::interval)]
    #[arg(default_value = "60s")]
    pub rebalance_interval: values::Interval,
}

#[derive(clap::Args)]
pub struct ShutdownFlags {
    /// How long to drain after SIGTERM
    #[arg(long, env = "FLOTILLA_SHUTDOWN_TIMEOUT", value_name = "TIME", value_parser = values::duration)]
    #[arg(default_value = "25s")]
    pub shutdown_timeout: Duration,
}
