//! The `cloison` command. The same binary is the supervisor, the Sentry and the gofers.

fn main() {
    cloison::cli::main()
}
