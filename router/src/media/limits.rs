//! The bounds on pictures and videos, and the hosts that they may come from.

use std::{fmt, str::FromStr, time::Duration};

use reqwest::Url;

#[derive(Clone, Debug)]
pub struct MediaLimits {
    /// Pictures and videos in one request.
    pub max_pictures: usize,
    /// In a picture or a frame as it was sent.
    pub max_source_pixels: u64,
    pub max_video_frames: usize,
    /// Half is for decoding, and half for results that no replica has asked for yet.
    pub memory_bytes: usize,
    pub allowed_domains: Vec<MediaDomain>,
    /// Of one remote file.
    pub max_fetch_bytes: usize,
    /// For all the remote files of one request.
    pub fetch_timeout: Duration,
    pub max_redirects: usize,
    /// For one run of `ffmpeg` or `ffprobe`.
    pub video_timeout: Duration,
}

impl Default for MediaLimits {
    fn default() -> Self {
        Self {
            max_pictures: 32,
            max_source_pixels: 100_000_000,
            max_video_frames: 768,
            memory_bytes: 1 << 30,
            allowed_domains: Vec::new(),
            max_fetch_bytes: 32 << 20,
            fetch_timeout: Duration::from_secs(30),
            max_redirects: 3,
            video_timeout: Duration::from_secs(120),
        }
    }
}

/// `example.com`, `*.example.com` for its subdomains, or either with a port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MediaDomain {
    /// As a URL spells it: in lower case, with Punycode.
    host: String,
    means_subdomains: bool,
    port: Option<u16>,
}

impl MediaDomain {
    pub(super) fn admits(&self, url: &Url) -> bool {
        let host = url.host_str().unwrap_or_default().trim_end_matches('.');
        let is_host = match self.means_subdomains {
            true => host.strip_suffix(&self.host).is_some_and(|start| start.ends_with('.')),
            false => host == self.host,
        };
        is_host && self.port.is_none_or(|port| url.port_or_known_default() == Some(port))
    }
}

impl FromStr for MediaDomain {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = || "give a host such as example.com, *.example.com or example.com:8443, with no scheme or path";
        let text = text.trim();
        let (means_subdomains, rest) = text.strip_prefix("*.").map_or((false, text), |rest| (true, rest));
        let url =
            Url::parse(&format!("http://{rest}")).ok().filter(|_| !rest.contains(['/', '\\', '@', '?', '#', '*']));
        let url = url.filter(|url| !means_subdomains || url.domain().is_some()).ok_or_else(advice)?;
        // A URL forgets a port that is its scheme's default.
        let port = rest.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        let host = url.host_str().map(|host| host.trim_end_matches('.')).filter(|host| !host.is_empty());
        Ok(Self { host: host.ok_or_else(advice)?.to_owned(), means_subdomains, port })
    }
}

impl fmt::Display for MediaDomain {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.means_subdomains { "*." } else { "" }, self.host)?;
        self.port.map_or(Ok(()), |port| write!(formatter, ":{port}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_admits_only_its_own_host() {
        for (domain, url, is_admitted) in [
            ("Pictures.test", "https://PICTURES.test./a.png", true),
            ("pictures.test", "http://pictures.test:8080/", true),
            ("pictures.test", "http://cdn.pictures.test/", false),
            ("pictures.test", "http://pictures.test.other.test/", false),
            ("pictures.test", "http://pictures.test@other.test/", false),
            ("*.pictures.test", "http://a.b.pictures.test/", true),
            ("*.pictures.test", "http://pictures.test/", false),
            ("*.pictures.test", "http://mypictures.test/", false),
            ("pictures.test:80", "http://pictures.test/", true),
            ("pictures.test:80", "https://pictures.test/", false),
            ("bücher.test", "http://xn--bcher-kva.test/", true),
            ("[::1]", "http://[::1]:9/", true),
        ] {
            let admits = domain.parse::<MediaDomain>().unwrap().admits(&url.parse().unwrap());
            assert_eq!(admits, is_admitted, "{domain} and {url}");
        }
        for text in ["", "*", "*.", ".", "https://pictures.test", "pictures.test/a", "a@b", "*.0.1", "a:b"] {
            assert!(text.parse::<MediaDomain>().is_err(), "{text}");
        }
    }
}
