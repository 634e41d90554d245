//! Files in chunks, as both ends of a link read and write them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use sateen_machine::{at_path, remove_folder};
use tokio::task::spawn_blocking;

use super::calls::CHUNK_BYTES;
use crate::stage;

/// The most files in a listing, so that the listing fits one message.
const MAX_LISTED: usize = 65_536;

/// Runs `work` on a blocking thread, so that a slow disk does not keep the process from answering.
pub(super) async fn at<T: Send + 'static>(
    path: &Path,
    work: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let path = path.to_owned();
    spawn_blocking(move || work(&path).map_err(at_path(&path))).await?
}

/// Whether a path stays within the folder that it is joined to.
pub(super) fn leads_down(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

pub(super) async fn read(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    at(path, move |path| {
        let (mut file, mut chunk) = (File::open(path)?, Vec::new());
        file.seek(SeekFrom::Start(offset))?;
        file.take(CHUNK_BYTES as u64).read_to_end(&mut chunk).map(|_| chunk)
    })
    .await
}

/// Writes one chunk. Readers see the file only once it is whole and durable.
pub(super) async fn write(
    path: &Path,
    offset: u64,
    chunk: Vec<u8>,
    is_last: bool,
) -> io::Result<()> {
    at(path, move |path| {
        let partial = path.with_added_extension("partial");
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file =
            File::options().write(true).create(offset == 0).truncate(offset == 0).open(&partial)?;
        file.write_all_at(&chunk, offset)?;
        if is_last { file.sync_all().and_then(|()| fs::rename(partial, path)) } else { Ok(()) }
    })
    .await
}

/// Lists the files below `folder` with their sizes, following no link. A missing folder is empty.
pub(super) async fn list(folder: &Path) -> io::Result<BTreeMap<PathBuf, u64>> {
    at(folder, |folder| {
        let (mut files, mut open) = (BTreeMap::new(), vec![PathBuf::new()]);
        while let Some(below) = open.pop() {
            let entries = match fs::read_dir(folder.join(&below)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                entries => entries?,
            };
            for entry in entries.flatten() {
                match entry.metadata() {
                    Ok(about) if about.is_dir() => open.push(below.join(entry.file_name())),
                    Ok(about) if about.is_file() => {
                        _ = files.insert(below.join(entry.file_name()), about.len())
                    }
                    _ => {}
                }
            }
            if files.len() > MAX_LISTED {
                return Err(io::Error::other(format!("it holds more than {MAX_LISTED} files")));
            }
        }
        Ok(files)
    })
    .await
}

/// Replaces the contents of `folder` with those of `archive`, or with nothing if that is missing.
pub(super) async fn unpack(archive: &Path, folder: &Path) -> io::Result<()> {
    let archive = archive.to_owned();
    at(folder, move |folder| {
        remove_folder(folder).and_then(|()| fs::create_dir_all(folder))?;
        if archive.exists() { stage(&archive, folder) } else { Ok(()) }
    })
    .await
}
