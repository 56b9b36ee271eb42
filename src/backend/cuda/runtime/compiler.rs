//! Compiled kernels, kept on disk so that a second run needs the driver alone.
//!
//! An entry is the file `kernels/<hash of sources and options>/<NVRTC version>`. It holds a cubin's SHA-256, then the cubin.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use sha2::{Digest, Sha256};

use super::Version;
use super::nvrtc::{Compiled, Nvrtc};
use super::sources::SOURCES;
use crate::backend::Suitability;
use crate::backend::kernel_cache::{read, write};
use crate::error::Result;
use crate::files::cache_dir;

/// Makes cubins for one GPU, with NVRTC or from the cache alone.
pub(in crate::backend::cuda) struct Compiler {
    architecture: u32,
    driver: Version,
    nvrtc: Result<Nvrtc>,
}

impl Compiler {
    pub(super) fn find(architecture: u32, driver: Version) -> Self {
        Self { architecture, driver, nvrtc: Nvrtc::find(architecture, driver) }
    }

    pub fn name(&self) -> Option<String> {
        Some(format!("NVRTC {}", self.nvrtc.as_ref().ok()?.version))
    }

    /// Without NVRTC, the cache is taken to hold what a current one would have built.
    pub(super) fn builds_wgmma(&self) -> bool {
        self.architecture == 90 && self.nvrtc.as_ref().map_or(true, Nvrtc::builds_wgmma)
    }

    /// Without NVRTC, only the models whose kernels are all in the cache can run.
    pub fn suitability(&self) -> Suitability {
        let has_kernels = || Some(fs::read_dir(kernels_folder()?).ok()?.next().is_some());
        match &self.nvrtc {
            Ok(_) => Suitability::Always,
            Err(_) if has_kernels() == Some(true) => Suitability::DependsOnModel,
            Err(missing) => Suitability::Never(missing.clone()),
        }
    }

    /// The names and texts of the templates, the source, its PTX and its log. The cache keeps only cubins, so this compiles.
    pub fn listing(&self, source: String, stem: &str) -> Result<Vec<(String, String)>> {
        let Compiled { ptx, log, .. } = self.compile(&source)?;
        let own = [("cu", source), ("ptx", ptx + "\n"), ("log", log + "\n")];
        let templates = SOURCES.iter().map(|&(name, text)| (format!("include/{name}"), text.into()));
        Ok(templates.chain(own.map(|(extension, text)| (format!("{stem}.{extension}"), text))).collect())
    }

    fn compile(&self, source: &str) -> Result<Compiled> {
        self.nvrtc.as_ref().map_err(Clone::clone)?.compile(source, self.architecture)
    }

    pub(super) fn cubin(&self, source: &str) -> Result<Vec<u8>> {
        let folder = kernels_folder().map(|kernels| kernels.join(self.key(source)));
        let version = match &self.nvrtc {
            Ok(nvrtc) => nvrtc.version.to_string(),
            Err(missing) => {
                return folder
                    .and_then(|folder| read_any(&folder, self.driver))
                    .ok_or_else(|| missing.clone());
            }
        };
        if let Some(cubin) = folder.as_ref().and_then(|folder| read(&folder.join(&version))) {
            return Ok(cubin);
        }
        let cubin = self.compile(source)?.cubin;
        if let Some(folder) = folder {
            // A cache that cannot be written costs time and nothing else.
            let _ = write(&folder, &version, &cubin);
        }
        Ok(cubin)
    }

    /// A hash of the templates, the options that they are compiled with, and `source`.
    pub fn key(&self, source: &str) -> String {
        static TEMPLATES: LazyLock<Sha256> =
            LazyLock::new(|| SOURCES.iter().fold(Sha256::new(), |hash, (_, text)| hash.chain_update(text)));
        let options = Nvrtc::options(self.architecture).join(" ");
        format!("{:x}", TEMPLATES.clone().chain_update(options).chain_update(source).finalize())
    }
}

fn kernels_folder() -> Option<PathBuf> {
    cache_dir().map(|cache| cache.join("kernels"))
}

/// An entry from any NVRTC whose major version is not above the driver's.
fn read_any(folder: &Path, driver: Version) -> Option<Vec<u8>> {
    let major = |path: &Path| path.file_stem()?.to_str()?.parse::<i32>().ok();
    let paths = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    paths.filter(|path| major(path).is_some_and(|major| major <= driver.0)).find_map(|path| read(&path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_entry_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), "13.0", b"a cubin").unwrap();
        assert_eq!(read_any(folder.path(), Version(13, 0)).unwrap(), b"a cubin");

        let path = folder.path().join("13.0");
        let whole = fs::read(&path).unwrap();
        for length in [0, 20, whole.len() - 1] {
            fs::write(&path, &whole[..length]).unwrap();
            assert_eq!(read(&path), None);
        }
    }
}
