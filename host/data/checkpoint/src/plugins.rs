//! The plugins that a checkpoint holds.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use sateen_model::ActivePlugin;
use sha2::{Digest, Sha256};

use crate::{Checkpoint, CheckpointError, Pending, Result};

fn path_in(folder: &Path, ActivePlugin { digest, .. }: &ActivePlugin) -> PathBuf {
    let digits = digest.trim_start_matches("sha256:").chars().filter(char::is_ascii_hexdigit);
    folder.join(format!("plugin-{}.wasm", String::from_iter(digits)))
}

impl Pending {
    pub fn add_plugin(&self, plugin: &ActivePlugin, file: &Path) -> Result<()> {
        let path = path_in(self.path(), plugin);
        let bytes = fs::read(file).map_err(CheckpointError::io(file))?;
        let written = fs::write(&path, bytes).and_then(|()| File::open(&path)?.sync_all());
        written.map_err(CheckpointError::io(&path))
    }
}

impl Checkpoint {
    pub fn plugin_file(&self, plugin: &ActivePlugin) -> PathBuf {
        path_in(&self.path, plugin)
    }

    pub(crate) fn verify_plugins(&self) -> Result<()> {
        for (_, _, plugin) in self.manifest.plugins.iter() {
            let (path, mut digest) = (self.plugin_file(plugin), Sha256::new());
            File::open(&path)
                .and_then(|mut file| std::io::copy(&mut file, &mut digest))
                .map_err(CheckpointError::io(&path))?;
            if format!("sha256:{}", hex::encode(digest.finalize())) != plugin.digest {
                return Err(CheckpointError::damaged(&path, "its digest does not match"));
            }
        }
        Ok(())
    }
}
