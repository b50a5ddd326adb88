//! The `abreast` program.

/// mimalloc keeps the memory of freed batches for reuse, in huge pages. With glibc's allocator, copying batches is a
/// fifth slower.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    abreast::cli::main()
}
