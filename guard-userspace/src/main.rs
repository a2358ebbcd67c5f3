fn main() -> std::process::ExitCode {
    turnguard::cli::main()
}
