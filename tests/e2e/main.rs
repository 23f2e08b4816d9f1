//! End-to-end tests of the `cloison` binary.
//!
//! When root runs them, each also runs as an ordinary user. Those that need root or more programs are ignored by default.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod annotation;
mod attributes;
mod audit;
mod bad_input;
mod boundary;
mod broken_sentry;
mod bundles;
mod capabilities;
mod cgroups;
mod conformance;
mod containers;
mod cp;
mod default_cgroup;
mod escapes;
mod git;
mod guide;
mod hard_links;
mod host_files;
mod images;
mod install;
mod jobs;
mod library;
mod lifecycle;
mod lifetime;
mod linux;
mod mcp;
mod mutation;
mod namespaces;
mod network;
mod old_kernels;
mod parsers;
mod path_rules;
mod patterns;
mod pods;
mod policy;
mod processes;
mod programs;
mod proxies;
mod random_operations;
mod readme;
mod review;
mod review_fidelity;
mod rlimits;
mod samples;
mod secrets;
mod serve;
mod shortcuts;
mod snapshots;
mod streams;
mod stub;
mod unsaved;
mod verify;
mod virtual_network;
mod volumes;
