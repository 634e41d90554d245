//! Reads what a job takes from the user's machine: its groups' files and its secrets.

use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use sateen_credentials::Secrets;
use sateen_job_file::JobFile;
use sateen_job_folder::JobDir;
use sateen_spec::SecretSource;
use sateen_text::Problems;

/// Snapshots the groups' files into `staging`, so that every launch gets the same files.
pub(crate) fn gather_files(file: &JobFile, staging: &Path) -> Result<(), Problems> {
    for group in &file.job.groups {
        let folder = staging.join(JobDir::GROUP_FILES).join(&group.name);
        let stage = |source: &PathBuf| {
            fs::create_dir_all(&folder).and_then(|()| sateen_cluster::stage(source, &folder))
        };
        let problem = |error| {
            file.problem(&["groups", &group.name, "files"], format!("cannot place {error}"))
        };
        group.files.iter().try_for_each(stage).map_err(problem)?;
    }
    Ok(())
}

/// Reads the initial value of each secret.
pub(crate) fn read_secrets(file: &JobFile) -> Result<Vec<(String, Vec<u8>)>, Problems> {
    let (names, mut secrets) = (Vec::from_iter(file.job.secrets.keys().cloned()), Vec::new());
    for (name, source) in &file.job.secrets {
        let value = match source {
            SecretSource::Env(variable) => env::var_os(variable)
                .map(OsStringExt::into_vec)
                .ok_or_else(|| format!("`{variable}` is not set")),
            SecretSource::File(path) => Secrets::read_file(path).map_err(|error| error.to_string()),
        };
        let value = value.map_err(|why| format!("secret `{name}` has no value: {why}"));
        let checked = value.and_then(|value| Secrets::check(name, &value, &names).map(|()| value));
        secrets.push((name.clone(), checked.map_err(|why| file.problem(&["secrets", name], why))?));
    }
    Ok(secrets)
}
