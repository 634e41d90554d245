//! Keeps a model at the newest checkpoint of a folder.

use std::path::PathBuf;

use sateen_checkpoint::{Checkpoint, CheckpointError};
use sateen_serving::{Draft, Loader};

use super::shown::Shown;
use crate::{Error, Result};

pub(super) struct Opened {
    dir: PathBuf,
    /// The job whose model it is, since others may save to the same folder.
    job: Option<String>,
    draft: Draft,
    loader: Loader,
}

impl Opened {
    pub(super) fn new(dir: PathBuf, draft: Draft) -> Self {
        Self { dir, job: None, draft, loader: Loader::default() }
    }

    fn newest(&self) -> std::result::Result<Checkpoint, CheckpointError> {
        self.job
            .as_ref()
            .map_or_else(|| Checkpoint::open(&self.dir), |it| Checkpoint::open_for(&self.dir, it))
    }

    pub(super) fn refresh(&mut self, shown: &Shown) -> Result<()> {
        let refused = |error: CheckpointError| Error::Invalid(error.to_string());
        loop {
            let checkpoint = self.newest().map_err(refused)?;
            match self.loader.load(&checkpoint, &mut self.draft) {
                Ok(snapshot) => {
                    self.job = Some(checkpoint.manifest().job.clone());
                    shown.show_saved(snapshot, &checkpoint, None);
                    return Ok(());
                }
                // The job has removed it meanwhile, in favour of a newer one.
                Err(_) if !checkpoint.path().exists() => {}
                Err(error) => return Err(refused(error)),
            }
        }
    }
}
