//! Decides whether a shard is saved whole, or as an increment to the job's last checkpoint.
//!
//! Each shard decides alone. A shard that has moved, or whose last save was lost, does not
//! recognize the last checkpoint's files as its own, and is saved whole.

use std::path::{Path, PathBuf};

use sateen_checkpoint::shard_file::path_of;
use sateen_checkpoint::{Checkpoint, SavedFile};

use crate::Shard;

/// The checkpoints in a job's own folder, each of which can be an increment to the one before.
pub struct Series {
    last: Option<Checkpoint>,
    increments: usize,
}

impl Series {
    /// Continues from the checkpoint `last`. At most `increments` files follow a whole file.
    pub fn new(last: Option<&Path>, increments: u32) -> Self {
        let last = last.and_then(|path| Checkpoint::open(path).ok());
        Self { last, increments: increments as usize }
    }
}

#[derive(Default)]
pub(crate) struct Saving {
    pub(super) frozen: Option<Freeze>,
    /// The files of the shard's last save in the series. Its blocks know what has changed since.
    pub(super) chain: Vec<SavedFile>,
}

impl Saving {
    pub(crate) fn is_under_way(&self) -> bool {
        self.frozen.is_some()
    }

    /// Makes the next save a whole one.
    pub(crate) fn break_off_series(&mut self) {
        self.chain.clear();
    }
}

#[derive(Clone)]
pub(super) struct Freeze {
    pub(super) save: u64,
    pub(super) is_of_series: bool,
    /// The files that this save adds to, and their folder.
    pub(super) base: Option<(PathBuf, Vec<SavedFile>)>,
    /// Whether the shard is unchanged, so that the files of `base` are all that the save needs.
    pub(super) is_unchanged: bool,
}

impl Shard {
    /// Takes a snapshot for save number `save`, which lasts until the shard is saved or thawed.
    pub(crate) fn freeze(&mut self, save: u64, series: Option<&Series>) {
        let has_changed =
            self.blocks.values().try_fold(false, |any, it| Some(it.has_changed()? | any));
        let base = series.and_then(|Series { last, increments }| {
            let (chain, last) = (std::mem::take(&mut self.saving.chain), last.as_ref()?);
            let can_go_on = !has_changed? || chain.len() <= *increments;
            let is_own = !chain.is_empty() && chain == last.manifest().contents.chain(self.id);
            let is_there = |(place, file): (usize, &SavedFile)| {
                path_of(last.path(), self.id, place)
                    .metadata()
                    .is_ok_and(|it| it.len() == file.bytes)
            };
            (can_go_on && is_own && chain.iter().enumerate().all(is_there))
                .then(|| (last.path().to_owned(), chain))
        });
        let (is_of_series, is_whole) = (series.is_some(), base.is_none());
        self.blocks.values_mut().for_each(|it| it.freeze(is_of_series, is_whole, &mut self.memory));
        let is_unchanged = !is_whole && has_changed == Some(false);
        self.saving.frozen = Some(Freeze { save, is_of_series, base, is_unchanged });
    }

    /// Ends whichever save is under way, which then fails.
    pub(crate) fn abandon_save(&mut self) {
        self.saving.frozen.as_ref().map(|it| it.save).into_iter().for_each(|save| self.thaw(save));
    }

    pub(crate) fn thaw(&mut self, save: u64) {
        if self.saving.frozen.take_if(|own| own.save == save).is_some() {
            self.blocks.values_mut().for_each(|block| block.frozen = None);
        }
    }
}
