//! `sateen plugin`.

use std::path::{Path, PathBuf};

use clap::Subcommand;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use sateen_job_folder::Home;
use sateen_kit::Check;
use sateen_machine::own_binary;
use sateen_model::{Error, Role, SlotShape};
use sateen_sandbox::{ConfigureError, Declared, Loaded, Plugin, Sandbox};

use crate::live::Params;
use crate::output::{self, note, say, table};
use crate::{Result, process};

#[derive(Subcommand)]
pub(crate) enum PluginCommand {
    /// Start a Rust project with a working plugin
    New {
        #[arg(value_parser = kind())]
        kind: Role,
        dir: PathBuf,
    },
    /// Compile a project, and print the path of its component
    Build {
        #[arg(default_value = ".")]
        dir: PathBuf,
    },
    /// Check a component or a bundled plugin, with no job
    Test {
        file: String,
        #[command(flatten)]
        params: Params,
        /// Nodes and containers for a policy or a handler
        #[arg(long, value_name = "FILE")]
        scenario: Option<PathBuf>,
    },
    /// Show the kind, digest, parameters and slots of a component or a bundled plugin
    Inspect { file: String },
    /// List the bundled plugins
    List,
}

fn kind() -> impl TypedValueParser<Value = Role> {
    PossibleValuesParser::new(Role::ALL.map(Role::name))
        .try_map(|name| Role::ALL.into_iter().find(|role| role.name() == name).ok_or("no kind"))
}

pub(crate) fn dispatch(command: PluginCommand) -> Result {
    match command {
        PluginCommand::New { kind, dir } => {
            let name = sateen_kit::create(kind, &dir)?;
            say(format_args!(
                "Wrote the {kind} `{name}` to {0}. Next: sateen plugin build {0}",
                dir.display()
            ))
        }
        PluginCommand::Build { dir } => {
            let path = sateen_kit::build(&dir)?;
            let (plugin, loaded) = load(&path.to_string_lossy()).map_err(|error| {
                Error::failed(format!("{error}; does it call one of the SDK's `export_` macros?"))
            })?;
            note(format_args!(
                "built {} of {}",
                loaded.role().described(),
                output::bytes(plugin.bytes().len() as u64)
            ));
            say(path.display())
        }
        PluginCommand::Test { file, params, scenario } => test(&file, &params, scenario.as_deref()),
        PluginCommand::Inspect { file } => inspect(&file),
        PluginCommand::List => {
            let rows = |role: Role| {
                Plugin::bundled_names(role).map(move |it| [it.into(), role.to_string()])
            };
            say(table(["PLUGIN", "KIND"], Role::ALL.into_iter().flat_map(rows)))
        }
    }
}

fn load(name: &str) -> Result<(Plugin, Loaded)> {
    let plugin = Plugin::find(name, Path::new(""), &Role::ALL).map_err(Error::BadInput)?;
    let sandbox = Sandbox::new(own_binary()?)?.with_cache(&Home::from_env()?.cache());
    let loaded = sandbox.load_any(&plugin, &Role::ALL).map_err(Error::bad_input)?;
    Ok((plugin, loaded))
}

fn test(name: &str, params: &Params, scenario: Option<&Path>) -> Result {
    let _levels = process::start_logging();
    let (_, loaded) = load(name)?;
    let params = loaded.signature().read(&params.typed).map_err(Error::bad_input)?;
    loaded.check(&params).map_err(|error| match error {
        ConfigureError::Fault(fault) => Error::failed(fault),
        other => Error::bad_input(other),
    })?;
    let checks = sateen_kit::check(&loaded, &params, scenario)?;
    let failed = checks.iter().filter(|check| check.outcome.is_err()).count();
    let row = |Check { name, outcome }: &Check| match outcome.clone() {
        Ok(seen) => [name.clone(), "ok".into(), seen],
        Err(why) => [name.clone(), "FAILED".into(), why],
    };
    say(table(["CHECK", "RESULT", "SEEN"], checks.iter().map(row)))?;
    match failed {
        0 => Ok(()),
        _ => Err(Error::failed(format!("{failed} of {} checks have failed", checks.len()))),
    }
}

fn inspect(name: &str) -> Result {
    let (plugin, loaded) = load(name)?;
    let (role, size) = (loaded.role(), output::bytes(plugin.bytes().len() as u64));
    say(format_args!("kind: {role}\nsize: {size}\ndigest: {}", plugin.digest()))?;
    // A plugin may refuse its own defaults, to make a parameter required.
    if let (Role::Optimizer, Ok(slots)) = (role, loaded.check(&Default::default())) {
        let slots = Vec::from_iter(slots.iter().map(|slot| match slot.shape {
            SlotShape::Element => slot.name.clone(),
            SlotShape::Row => format!("{} (per row)", slot.name),
        }));
        say(format_args!(
            "slots, by default: {}",
            if slots.is_empty() { "none".into() } else { slots.join(", ") }
        ))?;
    }
    let row = |Declared { name, help, default }: &Declared| {
        [name.clone(), default.to_string(), help.clone()]
    };
    match loaded.signature().parameters() {
        [] => say("parameters: none"),
        all => {
            say(format_args!("\n{}", table(["PARAMETER", "DEFAULT", "HELP"], all.iter().map(row))))
        }
    }
}
