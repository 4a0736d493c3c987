//! Keys and certificates on disk, made with `openssl` as users make them.

use std::fs;
use std::os::unix::fs::symlink;

use flotilla_tests::run;
use tempfile::TempDir;
use tokio::process::Command;

const NEW_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

pub struct Files(TempDir);

impl Files {
    pub fn new() -> Self {
        Self(TempDir::with_prefix("flotilla-secrets-").unwrap())
    }

    /// With the authorities `ca` and `other-ca`.
    pub async fn with_authorities() -> Self {
        let files = Self::new();
        for name in ["ca", "other-ca"] {
            files.certify(name, "-addext basicConstraints=critical,CA:TRUE").await;
        }
        files
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).into_os_string().into_string().unwrap()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Returns its path.
    pub fn write(&self, name: &str, text: &str) -> String {
        fs::write(self.path(name), text).unwrap();
        self.path(name)
    }

    /// Makes `NAME.crt` and `NAME.key` for servers and clients, for `subjects` such as `DNS:flotilla,IP:127.0.0.1`.
    pub async fn issue(&self, name: &str, authority: &str, subjects: &str) {
        let options = format!(
            "-CA {authority}.crt -CAkey {authority}.key -addext basicConstraints=CA:FALSE \
             -addext extendedKeyUsage=serverAuth,clientAuth -addext subjectAltName={subjects}"
        );
        self.certify(name, &options).await;
    }

    pub async fn certify(&self, name: &str, options: &str) {
        self.openssl(&format!("req -x509 {NEW_KEY} -subj /CN={name} -keyout {name}.key -out {name}.crt {options}"))
            .await;
    }

    pub async fn openssl(&self, arguments: &str) {
        run(Command::new("openssl").args(arguments.split_whitespace()).current_dir(&self.0), "").await.success();
    }

    /// Lays out or updates the folder `mount` as the kubelet does a Secret: by swapping one link, behind its files'.
    pub fn mount(&self, entries: &[(&str, &str)]) {
        let (mount, version) = (self.0.path().join("mount"), format!("..{}", rand::random::<u64>()));
        fs::create_dir_all(mount.join(&version)).unwrap();
        entries.iter().for_each(|(name, text)| fs::write(mount.join(&version).join(name), text).unwrap());
        symlink(&version, mount.join("..data_tmp")).unwrap();
        fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
        for (name, _) in entries.iter().filter(|(name, _)| !mount.join(name).is_symlink()) {
            symlink(format!("..data/{name}"), mount.join(name)).unwrap();
        }
    }
}
