//! Compiles kernels with NVRTC, and keeps the results on disk.

use std::ffi::{CStr, CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};

use super::libraries;
use crate::{Error, Result};

pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
}

macro_rules! source {
    ($name:literal) => {
        &$crate::cuda::compile::Source {
            name: $name,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/src/cuda/kernels/", $name)),
        }
    };
}
pub(super) use source;

const HEADERS: [&Source; 14] = [
    source!("attention.cuh"),
    source!("common.cuh"),
    source!("delta.cuh"),
    source!("experts.cuh"),
    source!("gate.cuh"),
    source!("hopper.cuh"),
    source!("latent.cuh"),
    source!("noise.cuh"),
    source!("packed.cuh"),
    source!("packed_product.cuh"),
    source!("paged.cuh"),
    source!("streaming.cuh"),
    source!("warp_attention.cuh"),
    source!("warp_product.cuh"),
];
const DIGEST_BYTES: usize = 32;

/// One source file with its sizes.
#[derive(Clone)]
pub struct Program {
    pub source: &'static Source,
    pub defines: Vec<(&'static str, usize)>,
}

impl Program {
    fn options(&self, capability: u32) -> Vec<String> {
        // Hopper's own instructions need the "a" target.
        let target = format!("-arch=sm_{capability}{}", if capability == 90 { "a" } else { "" });
        let defines = self.defines.iter().map(|(name, value)| format!("-D{name}={value}"));
        [target, "-std=c++17".into()].into_iter().chain(defines).collect()
    }

    /// Machine code from the cache, or compiled and then cached. A cache that cannot be used only costs time.
    pub fn cached(&self, capability: u32) -> Result<Vec<u8>> {
        let Some(folder) = cache_folder() else { return self.compile(capability) };
        let path = folder.join(self.cache_name(capability)?);
        if let Some(code) = read_verified(&path) {
            return Ok(code);
        }
        let code = self.compile(capability)?;
        if let Err(error) = write_verified(&folder, &path, &code) {
            tracing::debug!(%error, ?path, "a compiled kernel could not be cached");
        }
        Ok(code)
    }

    fn cache_name(&self, capability: u32) -> Result<String> {
        libraries::NVRTC.load()?;
        let (mut major, mut minor) = (0, 0);
        // SAFETY: NVRTC only writes the two numbers.
        unsafe { sys::nvrtcVersion(&mut major, &mut minor) };
        let mut hash = Sha256::new();
        hash.update(format!("{major}.{minor} {:?}", self.options(capability)));
        HEADERS.iter().chain([&self.source]).for_each(|source| hash.update(source.text));
        let key: String = hash.finalize()[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(format!("{}-{key}", self.source.name))
    }

    pub fn compile(&self, capability: u32) -> Result<Vec<u8>> {
        libraries::NVRTC.load()?;
        let options = self.options(capability);
        let failure = |cause: String| {
            Error::Device(format!("NVRTC could not compile {} with {}: {cause}", self.source.name, options.join(" ")))
        };
        let c_string = |text: &str| CString::new(text).expect("kernel sources hold no NUL");
        let (text, name) = (c_string(self.source.text), c_string(self.source.name));
        let (texts, names) = (HEADERS.map(|header| c_string(header.text)), HEADERS.map(|header| c_string(header.name)));
        let pointers =
            |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<*const c_char>>();
        let (texts, names) = (pointers(&texts), pointers(&names));
        let mut program = std::ptr::null_mut();
        // SAFETY: the strings outlive the program, which is destroyed once; the code buffer has the size asked for.
        unsafe {
            let count = HEADERS.len() as i32;
            sys::nvrtcCreateProgram(&mut program, text.as_ptr(), name.as_ptr(), count, texts.as_ptr(), names.as_ptr())
                .result()
                .map_err(|error| failure(error.to_string()))?;
            let code = result::compile_program(program, &options).and_then(|()| {
                let mut bytes = 0;
                sys::nvrtcGetCUBINSize(program, &mut bytes).result()?;
                let mut code = vec![0u8; bytes];
                sys::nvrtcGetCUBIN(program, code.as_mut_ptr().cast()).result().map(|()| code)
            });
            let code = code.map_err(|error| match result::get_program_log(program) {
                Ok(log) if !log.is_empty() => failure(CStr::from_ptr(log.as_ptr()).to_string_lossy().into_owned()),
                _ => failure(error.to_string()),
            });
            sys::nvrtcDestroyProgram(&mut program);
            code
        }
    }
}

fn cache_folder() -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("FLOTILLA_KERNEL_CACHE").or_else(|| Some(user_cache()?.join("flotilla/kernels")))
}

/// An entry is the code followed by its digest, since the driver trusts the code that it is given.
fn read_verified(path: &Path) -> Option<Vec<u8>> {
    let mut code = fs::read(path).ok()?;
    let digest = code.split_off(code.len().checked_sub(DIGEST_BYTES)?);
    (Sha256::digest(&code)[..] == digest[..]).then_some(code)
}

fn write_verified(folder: &Path, path: &Path, code: &[u8]) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(code)?;
    file.write_all(&Sha256::digest(code))?;
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_entry_is_not_used() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("entry");
        write_verified(folder.path(), &path, b"machine code").unwrap();
        assert_eq!(read_verified(&path).as_deref(), Some(&b"machine code"[..]));

        let whole = fs::read(&path).unwrap();
        for damaged in [&whole[..whole.len() - 1], &whole[1..], &[]] {
            fs::write(&path, damaged).unwrap();
            assert_eq!(read_verified(&path), None);
        }
    }
}
