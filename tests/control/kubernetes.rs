//! What is special about jobs on Kubernetes. `.ci/kubernetes` runs these, and the scenarios that both
//! kinds of cluster share.

mod access;
mod commands;
mod pods;
mod training;
