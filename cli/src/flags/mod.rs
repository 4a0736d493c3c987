//! Groups of flags, and the parsers of their values.

mod adapters;
mod device;
mod etcd;
mod etcd_access;
mod kv_cache;
mod limits;
mod listen;
mod media;
mod model;
mod peers;
mod placement;
mod public;
mod roles;
pub mod secrets;
mod speculation;
pub mod values;

use std::ffi::OsString;

pub use adapters::adapter;
pub use device::DeviceChoice;
pub use etcd::EtcdFlags;
pub use listen::{ListenFlags, Listening, host_name};
pub use model::{ModelFlags, OptionFlags};
pub use placement::PlacementFlags;
pub use roles::{DeviceFlags, RouterFlags, ShutdownFlags, StepFlags};

/// vLLM has a few flags with one dash and two letters, which clap cannot declare.
pub fn respell(argument: OsString) -> OsString {
    match argument.to_str() {
        Some("-ep") => "--enable-expert-parallel".into(),
        Some(text) if matches!(text.split('=').next(), Some("-tp" | "-pp" | "-dp")) => format!("-{text}").into(),
        _ => argument,
    }
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, Parser};
    use flotilla_cluster::{Dtype, ModelOptions};

    use super::*;
    use crate::{Cli, Command, serve};

    fn serve(flags: &str) -> Result<serve::Args, String> {
        let arguments = ["flotilla", "serve"].into_iter().chain(flags.split(' ')).map(|it| respell(it.into()));
        match Cli::try_parse_from(arguments).map_err(|error| error.to_string())?.command {
            Command::Serve(args) => Ok(*args),
            _ => unreachable!(),
        }
    }

    #[test]
    fn every_flag_has_its_variable_and_is_in_the_manual() {
        Cli::command().debug_assert();
        let manual = include_str!("../../../docs/cli.md");
        let root = Cli::command();
        let documented_elsewhere = ["chat", "bench", "plan"];
        let commands =
            root.get_subcommands().filter(|it| !it.is_hide_set() && !documented_elsewhere.contains(&it.get_name()));
        let flags = commands.flat_map(|it| it.get_subcommands().chain([it])).flat_map(clap::Command::get_arguments);
        for (flag, name) in flags.filter(|it| !it.is_hide_set()).filter_map(|it| Some((it, it.get_long()?))) {
            assert_eq!(flag.get_env().unwrap(), &*format!("FLOTILLA_{}", name.to_uppercase().replace('-', "_")));
            for long in [name].into_iter().chain(flag.get_all_aliases().unwrap_or_default()) {
                assert!(manual.contains(&format!("`--{long}`")), "--{long} is not in docs/cli.md");
            }
        }
    }

    #[test]
    fn the_migration_guide_is_right_about_which_flags_exist() {
        let guide = include_str!("../../../docs/migrating.md");
        for (heading, columns, exists) in [("## Flags that are accepted", 3, true), ("## Flags to leave out", 1, false)]
        {
            let section = guide.split(heading).nth(1).and_then(|rest| rest.split("\n## ").next()).unwrap();
            let cells = section.lines().flat_map(|row| row.split('|').skip(1).take(columns));
            let flags: Vec<_> = cells.flat_map(|cell| cell.split('`')).filter(|code| code.starts_with("--")).collect();
            assert!(flags.len() > 10);
            for flag in flags {
                let is_unknown = serve(&format!("m {flag}")).is_err_and(|error| error.contains("unexpected argument"));
                assert_eq!(!is_unknown, exists, "{flag}");
            }
        }
    }

    #[test]
    fn parsers_are_set_kept_and_handed_back() {
        let given = |flags: &str| serve(flags).unwrap().model.given;
        let set =
            given("m --enable-auto-tool-choice --tool-call-parser Hermes --reasoning-parser deepseek-r1").request("m");
        let updated = given("m --reasoning-parser auto").with_parsers(set.clone());
        assert_eq!((updated.tool_call_parser.as_deref(), updated.reasoning_parser.as_deref()), (Some("hermes"), None));
        assert!(set.reasoning_parser.is_some() && updated.runs_like(&set));
    }

    #[test]
    fn no_flags_give_the_default_options() {
        assert_eq!(serve("m").unwrap().model.given.request("m").options, ModelOptions::default());
    }

    #[test]
    fn other_engines_spellings_mean_the_same() {
        let expected = ModelOptions {
            dtype: Dtype::Float16,
            tp: Some(2),
            pp: Some(3),
            max_model_len: Some(8192),
            max_num_seqs: 7,
            prefix_caching: false,
            cuda_graphs: false,
            ..ModelOptions::default()
        };
        for flags in [
            "m --dtype half -tp 2 -pp=3 --max-model-len 8K --max-num-seqs 7 --no-enable-prefix-caching --enforce-eager",
            "--model-path m --dtype float16 --tp-size 2 --pp-size 3 --context-length 8192 --max-running-requests 7 \
             --disable-radix-cache --disable-cuda-graph",
        ] {
            let model = serve(flags).unwrap().model;
            assert_eq!((model.source(), model.given.request("m").options), ("m", expected.clone()), "{flags}");
        }
    }

    #[test]
    fn other_engines_spellings_for_experts_mean_the_same() {
        let (tp, ep) = (Some(4), Some(4));
        let expected = ModelOptions { tp, ep, dp_attention: true, redundant_experts: 8, ..ModelOptions::default() };
        for flags in [
            "m --tp 4 --ep 4 --dp-attention --redundant-experts 8",
            "m -tp 4 -ep --dp-attention --num-redundant-experts 8",
            "m --tp-size 4 --ep-size 4 --enable-dp-attention --ep-num-redundant-experts 8",
        ] {
            assert_eq!(serve(flags).unwrap().model.given.request("m").options, expected, "{flags}");
        }
    }

    #[test]
    fn a_bad_value_is_refused_with_its_flag() {
        for (flag, value) in [
            ("--tp", "0"),
            ("--pp", "-1"),
            ("--ep", "0"),
            ("--redundant-experts", "-1"),
            ("--rebalance-interval", "often"),
            ("--max-num-seqs", "many"),
            ("--gpu-memory-utilization", "90"),
            ("--gpu-memory-utilization", "NaN"),
            ("--max-logprobs", "129"),
            ("--max-body-bytes", "3parsecs"),
            ("--stalled-reader-timeout", "0"),
            ("--served-model-name", ""),
            ("--tool-call-parser", "xlam"),
            ("--reasoning-parser", "hermes"),
            ("--port", "70000"),
        ] {
            let error = serve(&format!("m {flag}={value}")).err().unwrap();
            assert!(error.contains(flag) && error.contains(value), "{error}");
        }
    }
}
