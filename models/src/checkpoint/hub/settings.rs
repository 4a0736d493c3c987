//! The `HF_*` variables, read as the Python library reads them.

use std::path::PathBuf;
use std::time::Duration;

use crate::checkpoint::expand_home;

pub(crate) struct Settings {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub offline: bool,
    pub use_xet: bool,
    pub show_progress: bool,
    /// For an answer about a file.
    pub metadata_timeout: Duration,
    /// For the next bytes of a download.
    pub download_timeout: Duration,
    /// Before the first retry. It doubles with each.
    pub retry_delay: Duration,
}

impl Settings {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let clean =
            |text: String| Some(text.trim_start_matches('\u{feff}').trim().to_owned()).filter(|t| !t.is_empty());
        let text = |name| lookup(name).and_then(clean);
        let path = |name| text(name).map(|path| expand_home(&path));
        let flag = |name| text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()));
        let seconds = |name, default| {
            let given = text(name).and_then(|value| Duration::try_from_secs_f64(value.parse().ok()?).ok());
            given.filter(|duration| !duration.is_zero()).unwrap_or(Duration::from_secs(default))
        };

        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| expand_home("~/.cache"));
        let home = path("HF_HOME").unwrap_or_else(|| caches.join("huggingface"));
        let token_file = path("HF_TOKEN_PATH").unwrap_or_else(|| home.join("token"));
        let token = text("HF_TOKEN")
            .or_else(|| text("HUGGING_FACE_HUB_TOKEN"))
            .or_else(|| std::fs::read_to_string(token_file).ok().and_then(clean));
        Self {
            endpoint: text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            cache: path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home.join("hub")),
            token: token.filter(|_| !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            use_xet: !flag("HF_HUB_DISABLE_XET"),
            show_progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            metadata_timeout: seconds("HF_HUB_ETAG_TIMEOUT", 10),
            download_timeout: seconds("HF_HUB_DOWNLOAD_TIMEOUT", 30),
            retry_delay: Duration::from_millis(500),
        }
    }
}
