package main

import (
	"log"
	"os"
	"time"

	"github.com/IBM/sarama"
)

func saramaConfig(job job) *sarama.Config {
	sarama.Logger = log.New(os.Stderr, "", log.Lmicroseconds)
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	for name, value := range job.options {
		switch name {
		case "compression":
			must(config.Producer.Compression.UnmarshalText([]byte(value)))
		case "idempotent":
			config.Producer.Idempotent = true
			config.Producer.RequiredAcks = sarama.WaitForAll
			config.Net.MaxOpenRequests = 1
			// By default it gives up after 300 ms, and the other clients after minutes.
			config.Producer.Retry.Max = 600
		case "ca":
			config.Net.TLS.Enable, config.Net.TLS.Config = true, job.tls()
		case "certificate", "group":
		default:
			log.Fatalf("no such option: %s", name)
		}
	}
	return config
}

func saramaEncoder(text *string) sarama.Encoder {
	if text == nil {
		return nil
	}
	return sarama.StringEncoder(*text)
}

func saramaProduce(job job) {
	producer, err := sarama.NewAsyncProducer(job.brokers, saramaConfig(job))
	must(err)
	go func() {
		defer producer.AsyncClose()
		eachInputRecord(func(in record) {
			out := &sarama.ProducerMessage{Topic: job.topic, Key: saramaEncoder(in.Key), Value: saramaEncoder(in.Value)}
			if in.Timestamp != 0 {
				out.Timestamp = time.UnixMilli(in.Timestamp)
			}
			for _, each := range in.Headers {
				out.Headers = append(out.Headers, sarama.RecordHeader{Key: []byte(each.Name), Value: toBytes(each.Value)})
			}
			producer.Input() <- out
		})
	}()
	for failure := range producer.Errors() {
		log.Fatal(failure)
	}
}

type saramaMember struct{ topic string }

func (member saramaMember) Setup(session sarama.ConsumerGroupSession) error {
	announce("assigned", session.Claims()[member.topic])
	return nil
}

func (member saramaMember) Cleanup(session sarama.ConsumerGroupSession) error {
	announce("revoked", session.Claims()[member.topic])
	return nil
}

func (saramaMember) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for in := range claim.Messages() {
		out := record{in.Partition, in.Offset, in.Timestamp.UnixMilli(), toText(in.Key), toText(in.Value), []header{}}
		for _, each := range in.Headers {
			out.Headers = append(out.Headers, header{string(each.Key), toText(each.Value)})
		}
		emit(out)
		session.MarkMessage(in, "")
	}
	return nil
}

func saramaConsume(job job) {
	group, err := sarama.NewConsumerGroup(job.brokers, job.options["group"], saramaConfig(job))
	must(err)
	// Consume returns at each rebalance, and when the coordinator is lost.
	for ctx := untilEndOfInput(); ctx.Err() == nil; {
		if err := group.Consume(ctx, []string{job.topic}, saramaMember{job.topic}); err != nil {
			log.Print(err)
			time.Sleep(100 * time.Millisecond)
		}
	}
	must(group.Close())
}
