//! What is special about jobs on Kubernetes. `.ci/kubernetes` runs these, and the scenarios that all
//! kinds of cluster share.

mod access;
mod commands;
mod pods;
mod scheduling;
pub(crate) mod training;
