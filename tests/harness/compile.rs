//! Compiles each C program once, however many tests use it.

use super::Scene;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::process::Command;

impl Scene {
    /// Builds a C program as `./guest`, on the host.
    pub fn compile(&self, source: &str) {
        self.write("guest.c", source);
        self.build("guest", "-O1 guest.c", &[&self.workspace]);
    }

    /// Puts a program in the workspace. gcc runs in the first of the directories, which between them hold all its sources.
    pub fn build(&self, name: &str, arguments: &str, directories: &[&Path]) {
        let files = directories.iter().flat_map(|it| fs::read_dir(it).unwrap()).map(|it| it.unwrap().path());
        let mut sources: Vec<_> =
            files.filter(|it| it.extension().is_some_and(|it| it == "c" || it == "h")).collect();
        sources.sort();
        let mut hasher = DefaultHasher::new();
        arguments.hash(&mut hasher);
        sources.iter().for_each(|path| (path.file_name(), fs::read(path).unwrap()).hash(&mut hasher));
        let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:x}", hasher.finish()));
        let lock = File::create(program.with_extension("lock")).unwrap();
        lock.lock().unwrap();
        if !program.exists() {
            let script = format!(r#"gcc -o "$0.new" {arguments}; mv "$0.new" "$0""#);
            let status =
                Command::new("sh").args(["-ec", &script]).arg(&program).current_dir(directories[0]).status();
            assert!(status.unwrap().success());
        }
        self.write_program(name, fs::read(program).unwrap());
    }
}
