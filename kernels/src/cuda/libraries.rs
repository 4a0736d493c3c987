//! Finds NVIDIA's shared libraries. cudarc panics when one is missing, so each is loaded here first.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use libloading::Library;

use crate::{Error, Result};

pub struct SharedLibrary {
    /// File names, in order of preference.
    names: &'static [&'static str],
    cure: &'static str,
    loaded: OnceLock<Option<Library>>,
}

pub static DRIVER: SharedLibrary = SharedLibrary::new(&["libcuda.so.1"], "install NVIDIA's driver");
pub static NVRTC: SharedLibrary =
    SharedLibrary::new(&["libnvrtc.so.13", "libnvrtc.so.12"], "install CUDA's runtime libraries or nvidia-cuda-nvrtc");
pub static CUBLAS_LT: SharedLibrary = SharedLibrary::new(
    &["libcublasLt.so.13", "libcublasLt.so.12"],
    "install CUDA's runtime libraries or nvidia-cublas",
);
pub static NCCL: SharedLibrary = SharedLibrary::new(&["libnccl.so.2"], "install NCCL or nvidia-nccl-cu13");

impl SharedLibrary {
    const fn new(names: &'static [&'static str], cure: &'static str) -> Self {
        Self { names, cure, loaded: OnceLock::new() }
    }

    /// Once loaded, the library also answers to its plain name, which is how cudarc asks for it.
    pub fn load(&'static self) -> Result<&'static Library> {
        let loaded = self.loaded.get_or_init(|| self.names.iter().find_map(|name| find(name)));
        loaded.as_ref().ok_or_else(|| {
            Error::Unavailable(format!(
                "{} could not be loaded; {}, and put its folder in LD_LIBRARY_PATH",
                self.names[0], self.cure
            ))
        })
    }
}

fn open(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers may run at any time.
    unsafe { Library::new(path.as_os_str()) }.ok()
}

fn find(name: &str) -> Option<Library> {
    open(Path::new(name)).or_else(|| {
        let folder = usual_folders().into_iter().find(|folder| folder.join(name).exists())?;
        if name.starts_with("libnvrtc") {
            // NVRTC opens its built-ins by plain name, which works only if they are loaded already.
            let built_ins = children(&folder).filter(|path| file_name_starts_with(path, "libnvrtc-builtins.so"));
            built_ins.for_each(|path| std::mem::forget(open(&path)));
        }
        open(&folder.join(name))
    })
}

/// A CUDA toolkit's folder, then those of NVIDIA's wheels in any Python environment on the PATH.
fn usual_folders() -> Vec<PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let programs = env::var_os("PATH").unwrap_or_default();
    let wheels = env::split_paths(&programs)
        .filter(|bin| bin.is_absolute())
        .flat_map(|bin| children(&bin.join("../lib")))
        .filter(|path| file_name_starts_with(path, "python"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|packages| python.join(packages).join("nvidia")))
        .flat_map(|nvidia| children(&nvidia))
        .map(|wheel| wheel.join("lib"));
    toolkits.chain(["/usr/local/cuda".into()]).map(|toolkit| toolkit.join("lib64")).chain(wheels).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn file_name_starts_with(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix))
}
