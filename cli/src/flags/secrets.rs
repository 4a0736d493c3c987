//! Secrets on command lines. Every user of a machine can read those, so children get theirs in the environment.

use std::ffi::OsString;

use anyhow::ensure;
use flotilla_cluster::security::Secret;

pub const CLUSTER_SECRET: &str = "FLOTILLA_CLUSTER_SECRET";
pub const ETCD_PASSWORD: &str = "FLOTILLA_ETCD_PASSWORD";
const FLAGS: [&[u8]; 2] = [b"--cluster-secret", b"--etcd-password"];

/// With an empty shell variable, `--api-key $KEY --enforce-eager` would make the next flag the key.
pub fn refuse_flags<'a>(flag: &str, values: impl IntoIterator<Item = &'a Secret>) -> anyhow::Result<()> {
    let is_flag = |value: &Secret| value.expose().starts_with("--");
    ensure!(!values.into_iter().any(is_flag), "the value of {flag} starts with --, like a flag; is it missing?");
    Ok(())
}

/// The arguments without the flags that have those variables, and their values.
pub fn withheld(mut arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut kept = Vec::new();
    while let Some(argument) = arguments.next() {
        let mut parts = argument.as_encoded_bytes().splitn(2, |&byte| byte == b'=');
        if !parts.next().is_some_and(|flag| FLAGS.contains(&flag)) {
            kept.push(argument);
        } else if parts.next().is_none() {
            arguments.next();
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn both_spellings_of_a_secret_go_and_all_else_stays() {
        let arguments = "worker --cluster-secret --a= --etcd-password=b=c --cluster-secret-file d --etcd-user=e";
        let kept = super::withheld(arguments.split(' ').map(Into::into));
        assert_eq!(kept, ["worker", "--cluster-secret-file", "d", "--etcd-user=e"]);
    }
}
