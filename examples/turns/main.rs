//! Counts to `TARGET` together with the group's other instances.

use std::env;

use anyhow::{Context, Result};
use sateen_client::{Creation, Error, Job, Op};

const COUNT: &str = "/count";

fn main() -> Result<()> {
    let target: u64 = env::var("TARGET")?.parse().context("TARGET must be a whole number")?;
    let job = Job::connect()?;
    let _announcement = job.announce("counters", &format!("process {}", std::process::id()))?;
    let (store, reporter) = (job.store(), job.campaign("reporter")?);
    loop {
        let lock = job.lock("count")?;
        let stored = store.get(COUNT)?.map(|entry| String::from_utf8(entry.data)).transpose()?;
        let count: u64 = stored.as_deref().unwrap_or("0").parse()?;
        if count >= target {
            return Ok(job.report(&[("count", count as f64)])?);
        }
        if reporter.leads().is_some() {
            job.report(&[("count", count as f64)])?;
        }

        let next = (count + 1).to_string();
        let write = match stored {
            Some(_) => Op::set(COUNT, next, None),
            None => Op::create(COUNT, next, Creation::Persistent),
        };
        // This process may have been paused since it read, and have lost the lock to another.
        match store.commit(&[lock.fence().check(), write]) {
            Ok(_) => println!("counted {} under fence {}", count + 1, lock.fence().number()),
            Err(error @ (Error::Conflict { .. } | Error::InDoubt(_))) => eprintln!("{error}"),
            Err(error) => return Err(error.into()),
        }
    }
}
