//! Writes the SDK's bindings, so that a plugin's first build need not compile their generator.

use std::fs;

use anyhow::{Context, Result};
use wit_bindgen_core::wit_parser::Resolve;
use wit_bindgen_core::{Files, WorldGenerator};
use wit_bindgen_rust::{Opts, WithOption};

/// Each world has these types, and the SDK has one of each for all.
const SHARED: [(&str, &str); 3] =
    [("value", "Value"), ("parameter", "Parameter"), ("invalid", "Invalid")];

pub fn generate() -> Result<()> {
    for kind in ["optimizer", "placement", "handler"] {
        let mut resolve = Resolve::default();
        let (package, _) = resolve.push_path(format!("wit/{kind}"))?;
        let world = resolve.select_world(&[package], None)?;
        let types = resolve.packages[package].name.interface_id("types");
        let shared = |(name, own)| {
            let own = WithOption::Path(format!("crate::params::{own}"));
            (format!("{types}/{name}"), own)
        };
        let with = SHARED.map(shared).into();
        let options = Opts { with, format: true, pub_export_macro: true, ..Opts::default() };
        let mut files = Files::default();
        options.build().generate(&mut resolve, world, &mut files)?;
        let (_, source) = files.iter().next().context("wit-bindgen wrote nothing")?;
        fs::write(format!("plugins/sdk/src/generated/{kind}.rs"), source)?;
    }
    Ok(())
}
