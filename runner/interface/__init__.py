"""What an agent sees: Agent, Policy, time steps, specs, state trees and seeds."""
