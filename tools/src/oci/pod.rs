//! What an engine's annotations say of the pod that a container belongs to.

use super::spec::Config;
use std::path::Path;

/// Annotations by which containerd, and CRI-O and Podman, name a container's pod.
const POD_ID: [&str; 2] = ["io.kubernetes.cri.sandbox-id", "io.kubernetes.cri-o.SandboxID"];
/// Annotations in which containerd and CRI-O pass on the pod's uid in Kubernetes.
const POD_UID: [&str; 2] = ["io.kubernetes.cri.sandbox-uid", "io.kubernetes.pod.uid"];

pub fn is_member(config: &Config) -> bool {
    let annotations = config.annotations();
    POD_ID.iter().any(|name| annotations.contains_key(*name))
}

/// `None` unless a kubelet has asked for the container.
pub fn uid(config: &Config) -> Option<String> {
    let mut annotations = config.annotations();
    POD_UID.iter().find_map(|name| annotations.remove(*name)).filter(|uid| !uid.is_empty())
}

/// Whether a path without symbolic links is where the kubelet keeps an emptyDir of this pod.
pub fn is_empty_dir(path: &Path, uid: &str) -> bool {
    let above = path.components().rev().skip(1).map(|name| name.as_os_str());
    above.take(4).eq(["kubernetes.io~empty-dir", "volumes", uid, "pods"])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_pods_own_empty_dir_is_one() {
        let is_one = |rest: &str| is_empty_dir(&Path::new("/var/lib/kubelet/pods").join(rest), "a");
        assert!(is_one("a/volumes/kubernetes.io~empty-dir/x"));
        assert!(!is_one("b/volumes/kubernetes.io~empty-dir/x"));
        assert!(!is_one("a/volumes/kubernetes.io~csi/x"));
        assert!(!is_one("a/volumes/kubernetes.io~empty-dir"));
        assert!(!is_one("a/volumes/kubernetes.io~empty-dir/x/y"));
    }
}
